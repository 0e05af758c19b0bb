"""What a request, a row, a result and an error are. Nothing here does I/O."""

from .decoding import LISTED_CONTROLS, ListedControl, Matrix, PackedMatrix, predicted_text
from .errors import (
    BatchmillError,
    BatchNotFound,
    InvalidInput,
    KeyConflict,
    QueueUnavailable,
    QuotaExceeded,
    Refusal,
    ServiceError,
    UnknownModel,
    excerpt,
    over_quota,
)
from .json_text import (
    MAX_UNREAD_ID_BYTES,
    decode_with_gaps,
    id_of_unread,
    json_of,
    without_surrogates,
)
from .limits import (
    MAX_ROW_CHARACTERS,
    MAX_VALUES,
    check_counts,
    check_json,
    check_value,
    depths_of,
    detached,
)
from .messages import Function, ImageUrl, Message, Tool
from .providers import WRAPPERS
from .records import Completion, RawChoice, Record, Row, RowError, Usage, place, record_for
from .request import (
    SAMPLING_FIELDS,
    ChatRequest,
    StructuredOutputs,
    check_fields,
    overlay,
    parse_request,
    request_of,
)
from .result import FLAGS, Choice, Delta, Result, RowFailed, output_line, result_of
from .rows import CHAT_URL, TEXT_URL, InputRow, ParsedRow, parse_row
