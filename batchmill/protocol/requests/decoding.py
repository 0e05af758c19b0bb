"""The values of the decoding controls, and which controls a model's config has to list."""

from contextlib import suppress
from typing import Annotated, Any, Literal, get_args

from msgspec import DecodeError, Meta, Struct, json

# Each of these slows other rows, or needs an engine setting.
ListedControl = Literal[
    "top_p_decay",
    "no_repeat_ngram_size",
    "prompt_embedding_table",
    "return_context_logits",
    "return_generation_logits",
]
LISTED_CONTROLS: tuple[ListedControl, ...] = get_args(ListedControl)

_Size = Annotated[int, Meta(ge=0, lt=2**31)]


class PackedMatrix(Struct, frozen=True, forbid_unknown_fields=True):
    """Rows of little-endian numbers. In JSON, `data` is base64."""

    shape: tuple[_Size, _Size]
    dtype: Literal["float32"]
    data: bytes

    def __post_init__(self) -> None:
        if len(self.data) != (size := 4 * self.shape[0] * self.shape[1]):
            raise ValueError(f"`data` has {len(self.data):,} bytes, and this `shape` has {size:,}")


Matrix = Annotated[list[list[float]], Meta(min_length=1)] | PackedMatrix


class _Prediction(Struct):
    content: str


def predicted_text(prediction: Any) -> str:
    """The text of OpenAI's `prediction`. Any other value is a data set's own column."""
    if isinstance(prediction, str) and prediction.startswith("{"):  # as a table holds it
        with suppress(DecodeError, UnicodeError):
            return json.decode(prediction, type=_Prediction).content
    match prediction:
        case {"content": str() as text}:
            return text
        case {"content": list() as parts}:
            return "".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))
    return ""
