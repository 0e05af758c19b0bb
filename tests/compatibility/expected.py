"""What each sample must come to: what its own release made of it, with the changes named here."""

import json
import lzma
from pathlib import Path

from tests.compatibility.stored_data import ANY

SAMPLES = Path(__file__).with_name("samples")
MOMENTS = ("before", "after")  # a service has finished the sample


def departures(sample, found):
    with lzma.open(sample / "expected.json.xz") as file:
        expected = json.load(file)
    for change in CHANGES_SINCE.get(sample.name, ()):
        change(expected)
    unexpected = [
        f"/{moment}/{id} is listed"
        for moment in MOMENTS
        for id in found[moment].keys() - expected[moment].keys()
    ]
    return [*differences(expected, found), *unexpected]


def differences(expected, found, path=""):
    """A later release may add keys."""
    if isinstance(expected, dict) and isinstance(found, dict):
        for key, value in expected.items():
            yield from differences(value, found.get(key, "<missing>"), f"{path}/{key}")
    elif isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        for index, pair in enumerate(zip(expected, found, strict=True)):
            yield from differences(*pair, f"{path}/{index}")
    elif expected not in (ANY, found):
        yield f"{path}: {found!r:.200} was {expected!r:.200}"


def client_lists_a_batch_that_is_validating(expected):
    (id,) = expected["after"].keys() - expected["before"].keys()
    expected["before"][id] = {"status": {"state": "validating", "owner": "ada", "total": 0}}


def client_lists_a_batch_whose_result_files_were_deleted(expected):
    (id,) = {batch["id"] for batch in expected["http"]["batches"]} - expected["after"].keys()
    status = {"state": "completed", "owner": "ada", "total": 2, "succeeded": 2, "has_rows": False}
    for moment in MOMENTS:
        expected[moment][id] = {"status": status}


def idempotency_key_is_the_batchs_key(expected):
    for upload, key in {"plain": "once", "validating table": "later"}.items():
        for moment in MOMENTS:
            expected[moment][expected["again"][upload]]["status"]["key"] = key


def string_that_was_both_kinds_of_key_stays_with_the_clients_batch(expected):
    expected["again"]["twice"] = "idempotency_key_reused"


def fingerprint_counts_the_defaults_of_a_config(expected):
    """Only the engine's part differs, and only in the row that had yet to run."""
    (batch,) = [b for b in expected["after"].values() if b["status"].get("key") == "half tuned"]
    (earlier,) = batch["status"]["fingerprints"]
    _, weights, _, profile = earlier.split("_")
    later = f"fp_{weights}_40e97bf2_{profile}"
    batch["status"]["fingerprints"] = {earlier: 1, later: 1}
    batch["results"][1]["response"]["body"]["system_fingerprint"] = later


def model_of_a_retry_holds_for_its_own_rows_alone(expected):
    expected["again"]["moved"][2] = ["whole", "m"]


def run_keeps_no_failure(expected):
    """The row that is too long is refused again, in today's words."""
    refused = expected["run"]["results"][22]
    refused["id"] = refused["response"]["request_id"] = refused["response"]["body"]["error"][
        "message"
    ] = ANY


CHANGES_SINCE = {
    "08686cb": [client_lists_a_batch_that_is_validating, run_keeps_no_failure],
    "71d24f1": [
        client_lists_a_batch_whose_result_files_were_deleted,
        idempotency_key_is_the_batchs_key,
        string_that_was_both_kinds_of_key_stays_with_the_clients_batch,
        fingerprint_counts_the_defaults_of_a_config,
        model_of_a_retry_holds_for_its_own_rows_alone,
        run_keeps_no_failure,
    ],
}
