// Saving a batch's results as a file.

import { batchPath } from "./address.js";
import { save } from "./api.js";
import { ask, toast } from "./dialogs.js";
import { conditionsOf, filterHere } from "./filter.js";
import { checkbox, field, select } from "./parts.js";

const FORMATS = Object.entries({ jsonl: "JSONL", csv: "CSV", parquet: "Parquet" });

export function askToDownload(batch) {
  const filter = filterHere();
  const conditions = conditionsOf(filter).join(" · ");
  ask({
    title: "Download the results",
    body: [
      field("Format", select({ name: "format" }, FORMATS)),
      conditions && checkbox(`Only these rows: ${conditions}`, "filtered", true),
      checkbox("With the raw text that the model wrote", "raw"),
    ],
    verb: "Download",
    act(form) {
      const asked = { format: form.get("format"), raw: form.has("raw") };
      const query = { ...asked, ...(form.has("filtered") && filter) };
      save(`${batchPath(batch.id)}/content`, query, (error) => toast(error.message, "bad"));
      toast("Your browser saves the file as soon as the service has made it.");
    },
  });
}
