"""What a request, a row, a result and an error are. Nothing here does I/O."""

from .errors import (
    BatchmillError,
    BatchNotFound,
    CacheNotFound,
    InvalidInput,
    KeyConflict,
    QueueUnavailable,
    QuotaExceeded,
    Refusal,
    Refusals,
    ServiceError,
    UnknownModel,
    WrongState,
    excerpt,
    missing_extra,
    over_quota,
)
from .escalation import Escalation, first_answer, lots_of
from .identity import ModelIdentity
from .requests.bad_fields import nearest
from .requests.decoding import LISTED_CONTROLS, ListedControl, Matrix, PackedMatrix, predicted_text
from .requests.json_text import (
    MAX_UNREAD_ID_BYTES,
    decode_with_gaps,
    id_of_unread,
    json_of,
    without_surrogates,
)
from .requests.limits import (
    MAX_ROW_CHARACTERS,
    MAX_VALUES,
    check_counts,
    check_json,
    check_value,
    depths_of,
    detached,
)
from .requests.messages import Function, ImageUrl, Message, Tool
from .requests.pooling import EmbeddingRequest, PoolingRequest, RerankRequest, count_inputs
from .requests.providers import WRAPPERS
from .requests.request import (
    GENERATION_NAMES,
    MAX_CHOICES,
    SAMPLING_FIELDS,
    ChatRequest,
    StructuredOutputs,
    check_fields,
    overlay,
    parse_request,
    pooling_request_of,
    request_of,
)
from .requests.rows import (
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
from .requests.schemas import MAX_DEPTH, WHOLE_ANSWER, SchemaWalk
from .requests.spans import MAX_SPANS, TextSpan
from .results.answer_types import AnswerType, reason_in, values_of
from .results.bodies import body_text, numbers_in, shared_copy
from .results.facets import (
    FAILED_ROW,
    MAX_LABEL_FIELDS,
    SUCCEEDED,
    UNFINISHED,
    facets_of,
    fields_in,
)
from .results.labels import label_of, labels_of
from .results.response_object import begun_response, echo_of, message_item, reasoning_item
from .results.result import FLAGS, Choice, Delta, Result, RowFailed, output_line, result_of
from .row_filter import FAILED, RowFilter, lowest_confidence
from .spec import (
    DEFAULT_OWNER,
    MAX_DEADLINE_SECONDS,
    BatchKind,
    BatchSpec,
    Options,
    Priority,
    Progress,
    QueueOptions,
    ReadOptions,
    RowOptions,
    check_cache_name,
    check_priority,
)
from .stored import (
    NO_LABEL,
    Completion,
    EngineSpeed,
    FirstAnswer,
    RawChoice,
    Row,
    RowError,
    RowKind,
    StoredResult,
    Usage,
    Vectors,
    place,
    record_for,
)
