"""What a request, a row, a result and an error are. Nothing here does I/O."""

from .answer_types import AnswerType, values_of
from .bad_fields import nearest
from .bodies import body_text, numbers_in
from .confidence import check_threshold, is_doubtful, lowest_confidence, never_measured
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
from .facets import (
    FAILED_ROW,
    MAX_LABEL_FIELDS,
    SUCCEEDED,
    UNFINISHED,
    RowFilter,
    facets_of,
    fields_in,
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
from .pooling import EmbeddingRequest, PoolingRequest, RerankRequest, count_inputs, is_pooling
from .providers import WRAPPERS
from .records import Completion, RawChoice, Record, Row, RowError, Usage, Vectors, place, record_for
from .request import (
    GENERATION_NAMES,
    SAMPLING_FIELDS,
    ChatRequest,
    StructuredOutputs,
    check_fields,
    overlay,
    parse_request,
    pooling_request_of,
    request_of,
)
from .response_object import echo_of
from .result import FLAGS, Choice, Delta, Result, RowFailed, output_line, result_of
from .rows import (
    CHAT_URL,
    EMBEDDINGS_URL,
    RERANK_URL,
    RESPONSES_URL,
    TEXT_URL,
    URLS,
    InputRow,
    ParsedRow,
    parse_row,
)
from .schemas import MAX_DEPTH, WHOLE_ANSWER, SchemaWalk
from .spans import MAX_SPANS, TextSpan
