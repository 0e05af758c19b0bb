// One batch: how far it is, what its answers add up to, and its rows.

import {
  actionsOn,
  countedAs,
  countsOf,
  hasEnded,
  nameOf,
  progressBar,
  progressOf,
  validationErrors,
  whyWaiting,
} from "./actions.js";
import { batchPath, link } from "./address.js";
import { get } from "./api.js";
import { countsSection } from "./batch-counts.js";
import { h } from "./dom.js";
import { askToDownload } from "./download.js";
import { escalateButton, escalationCard } from "./escalation.js";
import { counted, duration, moment, money, percent, short, whole } from "./format.js";
import { IDLE_POLL_SECONDS, live, POLL_SECONDS } from "./live.js";
import { button, facts, heading, notice, stat, stateTag } from "./parts.js";
import { rowsSection } from "./rows.js";

export function batchView({ me, ids: [id], signal }) {
  document.title = "Batch · Batchmill";
  const onChange = (isGone) => (isGone ? location.assign(link("/batches")) : overview.refresh());
  const counts = countsSection(id, me, signal);
  const rows = rowsSection({ id, me, signal, onRerun: onChange, onFilter: counts.onQuery });
  const overview = live({
    signal,
    async load(its) {
      try {
        const summary = await get(`${batchPath(id)}/summary`, {}, its);
        for (const part of [counts, rows]) part.follow(summary);
        return summary;
      } catch (error) {
        if (error.status === 404) for (const part of [counts, rows]) part.follow(null);
        throw error;
      }
    },
    draw: (summary) => drawn(summary, me, onChange),
    every: ({ batch }) => !me.viewing && (hasEnded(batch) ? IDLE_POLL_SECONDS : POLL_SECONDS),
  });
  return {
    nodes: [
      !me.viewing && h("a.back", { href: link("/batches") }, "Batches"),
      overview.element,
      counts.element,
      rows.element,
    ],
    onQuery() {
      counts.onQuery();
      rows.onQuery();
    },
  };
}

function drawn(summary, me, onChange) {
  const { batch } = summary;
  const { state, has_rows: hasRows, program } = batch.batchmill;
  const toScore = h("a.button", { href: link(`${batchPath(batch.id)}/score`) }, "Score");
  const isWhole = hasRows && hasEnded(batch);
  const actions = [
    isWhole && !me.viewing && button("Download…", () => askToDownload(batch)),
    isWhole && !program && toScore,
    !me.viewing && [hasRows && escalateButton(summary, onChange), actionsOn(batch, onChange)],
  ];
  return [
    heading(nameOf(batch), actions),
    !me.viewing && h(".byline", stateTag(state), about(batch)),
    notices(summary),
    batch.usage && figures(batch),
    escalationCard(batch, onChange),
  ];
}

function about(batch) {
  const { models, owner, priority, key, cache, reused, cache_note: note } = batch.batchmill;
  const known = counted(reused, batch.batchmill.program ? "answer" : "row");
  return facts([
    ["Model", models.join(", ")],
    ["Owner", owner],
    ["Priority", priority],
    ["Created", moment(batch.created_at)],
    ["Deadline", !hasEnded(batch) && batch.expires_at && moment(batch.expires_at)],
    ["Id", batch.id],
    ["Key", key],
    ["Cache", cache],
    ["Known to it", cache && [known, note].filter(Boolean).join("; ")],
    ...Object.entries(batch.metadata ?? {}).filter(([name]) => name !== "name"),
  ]);
}

function notices({ batch, complete }) {
  const { state, has_rows: hasRows } = batch.batchmill;
  const [waiting, isGone] = [whyWaiting(batch), !hasRows && batch.usage];
  return [
    waiting && notice("warn", "Why it waits", waiting),
    state === "validating" && !waiting && notice("info", "The file is being read"),
    validationErrors(batch),
    isGone && notice("info", "Its rows and answers are no longer kept"),
    !complete && notice("info", "Some counts are missing", "Filtering still finds every row."),
  ];
}

function figures(batch) {
  const { total, done, failed } = progressOf(batch);
  const {
    seconds_left: left,
    rows_per_second: rate,
    program,
    gpu_seconds: seconds,
    cost,
  } = batch.batchmill;
  const { input_tokens: read, output_tokens: written } = batch.usage;
  const cached = batch.usage.input_tokens_details.cached_tokens;
  const reasoning = batch.usage.output_tokens_details.reasoning_tokens;
  const end = batch[`${batch.status}_at`];
  const pace = rate > 0 && `${short(rate)} ${countedAs(batch)} a second`;
  const retry = batch.batchmill.last_retry;
  const took = retry
    ? stat("Last rerun", counted(retry.rows, "row"), pace)
    : stat("Took", duration(end - batch.created_at), pace && `${pace} once begun`);
  const failures = failed > 0 && !program ? toFailed(batch, whole(failed)) : whole(failed);
  return h(
    "section.card.figures",
    h(
      "dl.stats",
      stat("Rows done", whole(done), `${percent(done / (total || 1))} of ${whole(total)}`),
      stat("Failed", failures, failed > 0 && `${percent(failed / done)} of those done`),
      program && callFigures(batch),
      hasEnded(batch)
        ? end && took
        : stat("Time left", left ? duration(left) : "Unknown", left > 0 && pace),
      stat("Tokens read", short(read), cached > 0 && `${percent(cached / read)} cached`),
      stat(
        "Tokens written",
        short(written),
        reasoning > 0 && `${percent(reasoning / written)} reasoning`,
      ),
      seconds > 0 && stat("GPU-seconds", short(seconds), cost && `cost ${money(cost)}`),
    ),
    progressBar(batch),
    program && failed > 0 && h("small", "The program's output says why each failed row failed."),
  );
}

const toFailed = (batch, text) =>
  h("a", { href: link(batchPath(batch.id), { where: "state:failed" }) }, text);

function callFigures(batch) {
  const { done, failed } = countsOf(batch);
  const { program, steps } = batch.batchmill;
  const open = program.begun - program.succeeded - program.failed;
  return [
    !hasEnded(batch) && stat("Rows under way", whole(open)),
    stat(
      "Calls done",
      whole(done - steps),
      failed > 0 && toFailed(batch, `${whole(failed)} failed`),
    ),
    steps > 0 && stat("Steps recorded", whole(steps)),
  ];
}
