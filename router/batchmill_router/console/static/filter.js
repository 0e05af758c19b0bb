// Which of a batch's rows the address asks for. The list, the counts, a rerun and a download agree.

import { batchPath, here } from "./address.js";
import { get } from "./api.js";
import { facetName } from "./words.js";

export const NO_FILTER = { where: null, text: null, confidence_below: null, after: null };

/** As the API takes it. */
export function filterHere() {
  const { query } = here();
  return {
    where: query.getAll("where"),
    text: query.get("text")?.trim() ?? "",
    confidence_below: Number(query.get("confidence_below")) || null,
  };
}

export const asPercent = (share) => share && Number((share * 100).toPrecision(12));

/** In words. There are none if the filter takes every row. */
export const conditionsOf = ({ where, text, confidence_below: below }) =>
  [
    ...where.map(facetName),
    below && `Below ${asPercent(below)}% sure`,
    text && `Containing “${text}”`,
  ].filter(Boolean);

/** The service counts for a while and says where to go on, so this adds its parts up. */
export async function countRows(id, filter, signal, onPart) {
  const sum = { rows: 0, refused: 0, to_rerun: 0, facets: {} };
  for (let after = null; ; onPart?.(sum)) {
    const part = await get(`${batchPath(id)}/counts`, { ...filter, after }, signal);
    for (const name of ["rows", "refused", "to_rerun"]) sum[name] += part[name];
    for (const [facet, rows] of Object.entries(part.facets)) {
      sum.facets[facet] = (sum.facets[facet] ?? 0) + rows;
    }
    after = part.after;
    if (!after) return sum;
  }
}
