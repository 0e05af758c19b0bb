"""How far a batch's escalation has come, and what it has certified and saved."""

import math

from msgspec import Struct

from batchmill.store import BatchState

WORTHWHILE = 0.1  # a smaller share of the larger model's rows hardly pays for the first model


class EscalationStatus(Struct, frozen=True):
    model: str
    agree: float
    sampled: int
    escalated: int  # rows that have its answer, the sample's included
    void: bool = False  # whether a retry has changed answers since, so that no bound holds
    done: bool = False  # the rest is known only then
    agreed: int | None = None  # of the sample
    threshold: float | None = None  # rows above this confidence kept their labels; None: all did
    failed: int = 0  # rows that it was given, and could not answer
    agreement: float | None = None  # at least this share has its label, with a probability of 95%
    saved: float | None = None  # the share of the rows that it was spared
    gpu_saved: float | None = None  # the share of its GPU time for all rows, if that is known
    pays: bool | None = None

    def lines(self) -> list[str]:
        if self.agreement is None:
            why = "a retry has changed answers since" if self.void else "it has not ended"
            return [f"{self.escalated:,} rows have gone to {self.model}; no bound holds, as {why}"]
        kept = "no other labelled row"
        if self.threshold is not None:
            kept = f"those with a confidence of up to {self.threshold:.6g}"
        gpu = ""
        if self.gpu_saved is not None:
            gpu = f", and took about {1 - self.gpu_saved:.0%} of the GPU time of {self.model} alone"
        said = [
            f"{self.escalated:,} rows went to {self.model}: a sample of {self.sampled:,}, in which "
            f"{self.agreed:,} agreed, and {kept}",
            self.failed and f"{self.failed:,} more got no label there, and are as they were",
            f"at least {math.floor(self.agreement * 1000 + 1e-6) / 1000:.1%} of the labels are "
            f"those of {self.model}, with a probability of 95%",
            "agreement with a model is not truth; `score` compares with your own labels",
            f"that spared it {self.saved:.0%} of the rows{gpu}",
            not self.pays and f"this cascade does not pay; run {self.model} alone",
        ]
        return [line for line in said if isinstance(line, str)]


def escalation_of(batch: BatchState) -> EscalationStatus | None:
    if not (step := batch.escalation):
        return None
    begun = (step.model, step.agree, step.sampled, batch.escalated, batch.altered)
    if step.agreed is None or batch.altered or batch.state != "completed":
        return EscalationStatus(*begun)
    failed, rows = max(batch.to_escalate - batch.escalated, 0), max(batch.succeeded, 1)
    saved, gpu_saved = max(1 - batch.to_escalate / rows, 0), None
    if (speed := batch.speed) and not batch.reused:  # which is the larger model's, as it ran last
        run = batch.usage - batch.shared_usage
        context = run.completion_tokens * (run.prompt_tokens + run.completion_tokens / 2) / rows
        alone = (run.computed_tokens * speed.token + context * speed.context) * speed.gpus
        gpu_saved = 1 - batch.gpu_seconds / alone if alone else None
    return EscalationStatus(
        *begun,
        done=True,
        agreed=step.agreed,
        threshold=step.cut[0] if step.cut else None,
        failed=failed,
        agreement=max(step.agreement - failed / rows, 0),
        saved=saved,
        gpu_saved=gpu_saved,
        pays=saved >= WORTHWHILE if gpu_saved is None else gpu_saved > 0,
    )
