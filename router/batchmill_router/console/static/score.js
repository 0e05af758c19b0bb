// A batch's answers against a column of right labels. Each figure is a link to its rows.

import { batchPath, here, link, linkHere } from "./address.js";
import { get } from "./api.js";
import { h, isObject } from "./dom.js";
import { counted, whole } from "./format.js";
import { live } from "./live.js";
import { card, empty, field, heading, loading, notice, select, stat, table } from "./parts.js";
import { bar, columns } from "./plots.js";
import { findRows } from "./rows.js";

const ASKED = ["gold", "against", "field", "relabel"];
const SHOWN = 12; // labels
const NONE = "No answer";

const share = (value) => (value === null ? "" : `${(100 * value).toFixed(1)}%`);
const range = ({ low, high }) => `${share(low)} to ${share(high)}`;
const points = (value) => `${value > 0 ? "+" : ""}${(100 * value).toFixed(1)}`;
const figure = (name, { accuracy }) => stat(name, share(accuracy.value), range(accuracy));

export function scoreView({ ids: [id], signal }) {
  const asked = Object.fromEntries(ASKED.map((name) => [name, here().query.get(name)]));
  const form = live({ signal, load: (its) => namesIn(id, its), draw: (n) => formOf(n, asked) });
  const report =
    (asked.gold || asked.against) &&
    live({
      signal,
      waiting: "Scoring…",
      load: (its) => get(`${batchPath(id)}/score`, asked, its),
      draw: ({ score }) => (score ? drawn(score, id, asked) : loading("Scoring…")),
      every: ({ score }) => !score && 0.5,
    });
  const back = h("a.back", { href: link(batchPath(id)) }, "All rows");
  return { nodes: [back, heading("Score"), form.element, report?.element] };
}

/** The input's columns and the answer's fields, as a row that was answered has them. */
async function namesIn(id, signal) {
  const { rows } = await findRows(id, { where: "state:succeeded" }, null, 1, signal);
  const row = rows.length ? await get(`${batchPath(id)}/rows/${rows[0].id}`, {}, signal) : {};
  let answer = null;
  try {
    answer = JSON.parse(row.choices[0].content);
  } catch {
    // It is plain text, with one field.
  }
  return [row.metadata, answer].map((its) => Object.keys(isObject(its) ? its : {}));
}

function formOf([names, fields], asked) {
  if (!names.length && !asked.gold) {
    return empty("These rows have no columns", "Submit the right labels beside the text.");
  }
  const choice = (name, all, none) => {
    const known = new Set([...all, asked[name]].filter(Boolean));
    return select({ name }, [["", none], ...[...known].map((each) => [each, each])], asked[name]);
  };
  function onsubmit(event) {
    event.preventDefault();
    location.assign(linkHere(Object.fromEntries(new FormData(event.target))));
  }
  const meaning = { name: "relabel", value: asked.relabel, placeholder: "1=positive, 0=negative" };
  return h(
    "form.card.scoring",
    { onsubmit },
    field("Right labels", choice("gold", names, "None")),
    field("Other answers", choice("against", names, "None")),
    fields.length > 1 && field("Field", choice("field", fields, "The one with a confidence")),
    field("What the labels stand for", h("input", meaning)),
    h("button.primary", "Score"),
  );
}

function drawn(score, id, asked) {
  const reference = asked.gold ?? asked.against;
  const rowsWith = (...where) => ({ href: link(batchPath(id), { where }) });
  const cell = (value) => `column:${score.column}=${value}`;
  const answer = (label) => `answer:${score.field}=${label ?? ""}`;
  const linked = (rows, facet) => (rows ? h("a", rowsWith(facet), whole(rows)) : "0");
  const measure = score.gold ? "Accuracy" : "Agreement";
  return [
    h(
      "section.card.figures",
      h(
        "dl.stats",
        figure(measure, score),
        stat("Rows scored", whole(score.rows), `against ${reference}`),
        stat(NONE, linked(score.unanswered, answer(null)), "counted as wrong"),
        score.unlabelled > 0 &&
          stat("No right label", linked(score.unlabelled, cell("")), "not scored"),
        score.second && figure(`Accuracy of ${score.second.field}`, score.second),
      ),
    ),
    score.difference && verdict(score.difference),
    !score.gold && notice("info", "Agreement with a model is not truth"),
    h(
      ".plots",
      labelsCard(score, (label) => rowsWith(answer(label))),
      confusionsCard(score, (gold, label) => rowsWith(cell(gold), answer(label))),
    ),
    coverageCard(score, measure, (below) => rowsWith(`doubt:${score.field}=${below}`)),
  ];
}

function verdict({ accuracy, only_first: first, only_second: second, p_value: p, ...its }) {
  const [gap, low, high] = [accuracy.value, accuracy.low, accuracy.high].map(points);
  return notice(
    "info",
    `The difference ${its.could_be_chance ? "could" : "is unlikely to"} be chance`,
    `These answers less the others: ${gap} points (${low} to ${high}), p = ${p.toPrecision(2)}.`,
    `Only these have ${counted(first, "row")} right, and only the others ${whole(second)}.`,
  );
}

function labelsCard({ labels }, rowsOf) {
  const measured = (value) => [share(value), bar([["good", value ?? 0]], 1)];
  const cells = ({ label, rows, precision, recall }) => [
    label,
    h("a", rowsOf(label), label),
    whole(rows),
    measured(precision),
    measured(recall),
  ];
  const titles = [["Answer"], ...["Rows", "Precision", "Recall"].map((name) => [name, "number"])];
  const more = labels.length > SHOWN && h("small", `and ${whole(labels.length - SHOWN)} more`);
  return card("Labels", table("Labels", titles, labels.slice(0, SHOWN).map(cells), "grid"), more);
}

function confusionsCard({ confusions, labels }, rowsOf) {
  const place = (label) => (label ? labels.findIndex((its) => its.label === label) : labels.length);
  const commonest = (name) => [...new Set(confusions.map((each) => each[name]))].slice(0, SHOWN);
  const golds = commonest("cell").map((cell) => confusions.find((each) => each.cell === cell));
  const answers = commonest("answer").sort((a, b) => place(a) - place(b));
  const count = (cell, answer) => {
    const found = confusions.find((each) => each.cell === cell && each.answer === answer);
    if (!found) return "";
    const rows = counted(found.rows, "row");
    const title = `${cell || NONE}, answered ${answer ?? "with nothing"}: ${rows}`;
    const tone = found.gold === answer ? "good" : "bad";
    const attributes = { ...rowsOf(cell, answer), title, "aria-label": title };
    return h("a", attributes, whole(found.rows), bar([[tone, found.rows]], confusions[0].rows));
  };
  const line = ({ cell, gold }) => [
    cell,
    cell === gold ? cell || NONE : `${cell} (${gold})`,
    ...answers.map((answer) => count(cell, answer)),
  ];
  const titles = [["Should be", "name"], ...answers.map((answer) => [answer ?? NONE, "number"])];
  const lines = golds.sort((a, b) => place(a.gold) - place(b.gold)).map(line);
  const grid = table("Confusions", titles, lines, "grid");
  return card("Confusions", h(".sheet", { tabindex: 0 }, grid));
}

function coverageCard({ coverage }, measure, rowsBelow) {
  const steps = coverage.filter((each, at) => each.rows !== coverage[at - 1]?.rows);
  if (!steps.length) return null;
  const least = Math.min(...steps.map(({ accuracy }) => accuracy.value));
  const base = Math.max(Math.floor(20 * least - 1) / 20, 0);
  function column({ threshold, rows, share: kept, accuracy }) {
    const right = `${share(accuracy.value)} right (${range(accuracy)})`;
    return {
      amount: accuracy.value - base,
      title: `From ${share(threshold)} sure: ${counted(rows, "row")}, ${right}`,
      tick: `${whole(100 * kept)}%`,
      link: threshold > 0 && rowsBelow(threshold),
    };
  }
  return card(
    `${measure} against coverage`,
    columns(steps.map(column), () => `From ${share(base)} up to 100%`, 1 - base),
    h("small.axis", "The rows left as the confidence threshold rises. A click shows the others."),
  );
}
