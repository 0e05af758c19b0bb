// A batch's rows, filtered and paged by the service.

import { countsOf, hasEnded, unitOf } from "./actions.js";
import { batchPath, here, link, linkHere, remember } from "./address.js";
import { get } from "./api.js";
import { debounced, h, patch } from "./dom.js";
import { asPercent, filterHere } from "./filter.js";
import { percent, whole } from "./format.js";
import { lineForm } from "./line-form.js";
import { live } from "./live.js";
import { button, empty, select, table, tag } from "./parts.js";
import { rerunButton } from "./rerun.js";
import { facetName, flagWords, titleOf } from "./words.js";

const PAGE = 50;
const PATIENCE_SECONDS = 2; // after which the rows found so far are a page
const ORDERS = [
  ["", "As they ran"],
  ["confidence", "Least sure first"],
];
const COLUMNS = [
  ["Asked", "text"],
  ["Answer", "text"],
  ["Tokens", "number"],
];

/** The row that the reader comes back from. */
export const lastRead = { address: null };

/** The filter, with the order. */
export const listingHere = () => ({ ...filterHere(), order: here().query.get("order") });

/** The service ends a page early when it has searched for a while, so this asks on. */
export async function findRows(id, filter, after, limit, signal) {
  const rows = [];
  const deadline = performance.now() + PATIENCE_SECONDS * 1000;
  do {
    const asked = { ...filter, after, limit: limit - rows.length };
    const page = await get(`${batchPath(id)}/rows`, asked, signal);
    rows.push(...page.data);
    after = page.after;
  } while (after && rows.length < limit && !(rows.length && performance.now() > deadline));
  return { rows, after };
}

export function rowsSection({ id, me, signal, onRerun, onFilter }) {
  const [chips, actions] = [h(".chips"), h(".actions")];
  const earlier = new Map(); // the page before each that has been seen
  const element = h("section.rows", { hidden: true, "aria-label": "Rows" });
  let summary = null;
  let list = null;
  let page = null; // null while it loads
  let file = null; // one of the input's, if it has several

  const searched = "Search prompts and answers";
  const search = h("input", { type: "search", placeholder: searched, "aria-label": searched });
  const below = h("input", { type: "number", min: 0, max: 100, step: "any", placeholder: "any" });
  const order = select({ "aria-label": "Order" }, ORDERS);
  const doubts = h(".doubts", h("label.check", "Below", below, "% sure"), order);

  function apply() {
    const share = Number((Math.min(Math.max(below.value, 0), 100) / 100).toPrecision(12));
    remember({
      text: search.value.trim(),
      confidence_below: share,
      order: order.value,
      after: null,
    });
    drawTools();
    list.restart();
    onFilter();
  }

  function fillIn() {
    const { text, confidence_below: share, order: chosen } = listingHere();
    [search.value, below.value, order.value] = [text, asPercent(share), chosen ?? ""];
  }

  async function load(its) {
    const after = here().query.get("after");
    page = null;
    page = await findRows(id, listingHere(), after, PAGE, its);
    file ??= page.rows[0]?.file;
    earlier.set(linkHere({ after: page.after }), linkHere({}));
    return page;
  }

  function draw({ rows, after }) {
    const isLater = here().query.has("after");
    const before = isLater && earlier.get(linkHere({}));
    const mayGrow = isCostly() && !hasEnded(summary.batch);
    const pageLink = (text, href) => h("a.button", { href, "data-key": text }, text);
    const unit = unitOf(summary.batch);
    const none = isLater ? `No more ${unit}s match` : `No ${unit} matches`;
    return [
      rows.length ? rowsTable(id, rows, unit) : empty(none),
      h(
        "nav.pager",
        { "aria-label": "Pages of rows" },
        isLater && pageLink("First", linkHere({ after: null })),
        before && pageLink("Previous", before),
        after && pageLink("Next", linkHere({ after })),
        mayGrow && button("Search again", () => list.restart()),
      ),
    ];
  }

  /** Whether every row may have to be read for this page, which is then left to the reader. */
  function isCostly() {
    const { text, confidence_below: share, order: chosen } = listingHere();
    return Boolean(chosen || (!page?.after && (text || share)));
  }

  async function afterRerun() {
    await onRerun();
    list.refresh();
  }

  function drawTools() {
    const filter = filterHere();
    const chip = (facet) => {
      const href = linkHere({ where: filter.where.filter((each) => each !== facet), after: null });
      return h(
        "a.chip",
        { href, "aria-label": `Remove the filter ${facetName(facet)}` },
        facetName(facet),
      );
    };
    patch(chips, filter.where.map(chip));
    if (summary.batch.batchmill.program) patch(actions, lineForm(id, file));
    else patch(actions, !me.viewing && rerunButton(summary.batch, filter, afterRerun));
    const isMeasured = Object.keys(summary.facets).some((f) => f.startsWith("confidence:"));
    doubts.hidden = !(isMeasured || below.value || order.value);
  }

  /** A page of finished rows cannot change while the batch runs, so it is not read again. */
  function mayHaveChanged(before, now) {
    const [was, is] = [countsOf(before).done, countsOf(now).done];
    if (before.batchmill.state !== now.batchmill.state) return true;
    if (hasEnded(now)) return before.output_file_id !== now.output_file_id; // a quick rerun
    if (was === is || !page) return false;
    const isOpen = (row) => row.state === "unfinished" || row.awaits_retry;
    return is < was || (!order.value && page.rows.some(isOpen)) || !(page.after || isCostly());
  }

  function follow(latest) {
    const before = summary?.batch;
    summary = latest?.batch.batchmill.has_rows ? latest : null;
    element.hidden = !summary;
    if (!summary) return;
    drawTools();
    if (list) return before && mayHaveChanged(before, summary.batch) && list.refresh();
    list = live({ signal, load, draw, waiting: "Looking for rows…" });
    const title = h("h2", { tabindex: -1 }, titleOf(unitOf(summary.batch)));
    const tools = [title, chips, search, doubts, actions];
    element.append(h(".tools", { oninput: debounced(apply, signal) }, tools), list.element);
    list.first.then(findPlace).then(() => summary && drawTools());
  }

  function findPlace() {
    const left = [...element.querySelectorAll("td a")].find((a) => a.hash === lastRead.address);
    lastRead.address = null;
    if (left || here().query.size) (left ?? element).scrollIntoView(left && { block: "center" });
    left?.focus({ preventScroll: true });
  }

  async function onQuery() {
    if (!summary) return;
    fillIn();
    drawTools();
    await list.restart();
    if (signal.aborted) return;
    element.scrollIntoView();
    if (!element.contains(document.activeElement)) element.querySelector("h2").focus();
  }

  fillIn();
  return { element, follow, onQuery };
}

export function rowsTable(id, rows, unit = "row") {
  const cells = (row) => [
    row.id,
    h("a", { href: link(`${batchPath(id)}/${unit}s/${row.id}`, here().query) }, nameOfRow(row)),
    h(".clamp", { dir: "auto" }, row.asked),
    [h(".clamp", { dir: "auto" }, row.error?.message ?? row.answer), h(".tags", tagsOf(row))],
    row.usage && whole(row.usage.completion_tokens),
  ];
  const named = [unit === "call" ? "Call" : "Row", "id"];
  return table(titleOf(unit), [named, ...COLUMNS], rows.map(cells));
}

export const nameOfRow = (row) => (row.custom_id.trim() ? row.custom_id : `Line ${row.line}`);

function tagsOf(row) {
  return [
    row.state === "unfinished" && tag("idle", "Unfinished"),
    row.awaits_retry && tag("idle", "Rerun not finished"),
    row.retry_error && tag("bad", "Rerun failed", row.retry_error.message),
    row.error && tag("bad", facetName(`error:${row.error.code}`)),
    row.flags.map((flag) => tag("warn", ...flagWords(flag))),
    row.confidence !== null && tag("idle", `${percent(row.confidence)} sure`),
  ];
}
