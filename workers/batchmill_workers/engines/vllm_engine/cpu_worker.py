"""vLLM's worker for a CPU, mended for hybrid models. vLLM loads it in its own process."""

from dataclasses import replace
from typing import Any

from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker.cpu_worker import CPUWorker


class HybridCpuWorker(CPUWorker):  # type: ignore[misc]
    def get_kv_cache_spec(self) -> dict[str, Any]:
        """Mamba 2 offers to save its state in the middle of a pass, which only a GPU's kernel can
        do, so a prompt longer than a block would kill the engine. Now the pass ends there."""
        return {
            layer: replace(spec, num_prefill_checkpoint_blocks=0, prefill_checkpoint_alignment=None)
            if isinstance(spec, MambaSpec)
            else spec
            for layer, spec in super().get_kv_cache_spec().items()
        }
