"""What vLLM calls in each of its processes."""

from types import SimpleNamespace


def platform():
    return "h100.cuda.H100"


def complete_triton():
    """Without Triton, vLLM has a placeholder, whose configs lack what a hybrid's modules read."""
    from vllm.triton_utils import triton

    triton.Config = lambda *_, **__: SimpleNamespace(num_stages=1)
