"""Who is serving, how fast, and how much each owner has used and may use."""

from .identities import asked_identities, identity_of, tell_identity
from .members import (
    ALIVE_SECONDS,
    FAILURE_SHOWN_SECONDS,
    LOADING_SHOWN_SECONDS,
    Fleet,
    ReplicaInfo,
    ServiceInfo,
    autoscaler_id,
    check_model,
    heartbeat,
    lead,
    model_for,
    note_scaling,
    read,
    refuse_model,
    register,
    scaling_notes,
    setup_marks,
    shares_of,
)
