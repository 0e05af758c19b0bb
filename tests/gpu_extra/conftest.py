"""These tests need the official vLLM wheel, which `make check-gpu-extra` gives them."""

from batchmill_router.autoscale import vllm_is_cpu_build

collect_ignore_glob = ["test_*.py"] if vllm_is_cpu_build() else []
