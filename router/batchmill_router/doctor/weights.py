"""Verdicts on whether a model's weights can be had and held."""

from batchmill.doctor import Finding, size_text
from batchmill_workers.profile import Weights


def judge_weights(name: str, weights: Weights | None, is_offline: bool) -> Finding:
    if weights is None:
        return Finding("weights", "skipped", f"{name}: only loading can tell of its weights")
    total, missing = weights.total_bytes, weights.missing_bytes
    figures: dict[str, float] = {"total_bytes": total, "missing_bytes": missing}
    if not total:
        remedy = "name a model that has .safetensors or .bin files"
        return Finding("weights", "failed", f"{name} has no weights", remedy, figures)
    message = f"{name} has {size_text(total)}"
    if not missing:
        return Finding("weights", "ok", f"{message}, all on this machine", None, figures)
    message += f", with {size_text(missing)} still to download"
    if is_offline:
        remedy = "unset HF_HUB_OFFLINE, or give a folder that has them"
        return Finding("weights", "failed", message, remedy, figures)
    return Finding("weights", "ok", message, None, figures)


def judge_fit(name: str, weights: Weights, room: float, on_cpu: bool) -> Finding:
    """Never a failure: a smaller `dtype`, quantizing as it loads or offloading can make it fit."""
    message = f"a replica of {name} has {size_text(room)} for its weights and its KV cache"
    figures = {"room_bytes": room}
    if weights.total_bytes < room:
        return Finding("memory", "ok", message, None, figures)
    message += f", and the weights alone are {size_text(weights.total_bytes)}"
    more = "free some memory" if on_cpu else "raise the engine argument `tensor_parallel_size`"
    return Finding("memory", "warning", message, f"{more}, or use a smaller model", figures)
