// Bars and plots. They are drawn in percent, so they take any width.

import { h } from "./dom.js";

const share = (part, all) => `${all ? Math.min(100, (100 * part) / all) : 0}%`;

/** Parts are pairs of a class and an amount, laid end to end. */
export function bar(parts, all, label) {
  let before = 0;
  const piece = ([tone, amount]) => {
    const x = share(before, all);
    before += amount;
    return h(`rect.${tone}`, { x, width: share(amount, all), height: "100%" });
  };
  const meaning = label ? { role: "img", "aria-label": label } : { "aria-hidden": "true" };
  return h("svg.bar", meaning, parts.map(piece));
}

/** Each has an `amount`, a `title`, a `tick` below it, and perhaps a `link`'s attributes. */
export function columns(bars, format, most = Math.max(...bars.map((each) => each.amount))) {
  const column = ({ amount, title, tick, link, isChosen }) => {
    const height = amount && Math.max(amount, most / 60); // a rare one can still be seen
    const attributes = { ...link, title, "aria-label": title, "aria-current": isChosen && "true" };
    const drawn = h("rect", {
      y: share(most - height, most),
      height: share(height, most),
      width: "100%",
    });
    return h(
      link ? "a.column" : ".column",
      { role: !link && "img", ...attributes },
      h("svg", drawn),
      h("span", tick),
    );
  };
  return h("figure.plot", h(".top", format(most)), h(".columns", bars.map(column)));
}

/** Steps have a `start`, an `end`, an `amount` and a `title`. */
export function steps(all, { label, format, formatTime }) {
  const [first, last] = [all[0].start, all.at(-1).end];
  const most = Math.max(...all.map((step) => step.amount));
  const x = (time) => (100 * (time - first)) / (last - first);
  const y = (amount) => 100 - (most && (99 * amount) / most);
  const middles = all.map((step) => `${x((step.start + step.end) / 2)},${y(step.amount)}`);
  const line = `M0,${y(all[0].amount)} L${middles.join(" ")} 100,${y(all.at(-1).amount)}`;
  const hover = ({ start, end, title }) =>
    h("rect", { x: x(start), width: x(end) - x(start), height: 100 }, h("svg:title", title));
  return h(
    "figure.plot",
    h(".top", format(most)),
    h(
      "svg.steps",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": label },
      h("path.area", { d: `${line} V100 H0 Z` }),
      h("path.line", { d: line }),
      all.map(hover),
    ),
    h(".ends", h("span", formatTime(first)), h("span", formatTime(last))),
  );
}
