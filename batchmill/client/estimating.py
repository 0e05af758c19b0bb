"""The parts of `estimate` that its two forms share."""

from collections.abc import Mapping
from typing import Any

from batchmill.client.mapping import check_names
from batchmill.inputs import Reader, Source
from batchmill.protocol import BatchSpec, RowOptions
from batchmill.quality import Estimator
from batchmill.submit import overrides_of

_FOR_QUEUE = ("owner", "priority", "deadline", "cache", "dedupe")


def estimator_for(
    rows: Source, sample: float | None, gpu_hour: float | None, options: Mapping[str, Any]
) -> Estimator:
    """It reads the whole input."""
    own = {*RowOptions.__struct_fields__, *_FOR_QUEUE, "sample", "gpu_hour"}
    check_names("estimate", options, own - {"strict"})
    asked = BatchSpec.among(options).rows
    return Estimator(Reader(asked, defer=True).items(rows), overrides_of(asked), sample, gpu_hour)


def for_queue(options: Mapping[str, Any]) -> dict[str, Any]:
    """The others are in the sample's requests already."""
    return {name: options[name] for name in _FOR_QUEUE if name in options}
