"""vLLM's CUDA platform for a machine without a GPU. It answers as an H100 would."""

import sys
from types import ModuleType

import torch

for kernels in ("vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa3_C"):  # they need CUDA
    sys.modules[kernels] = ModuleType(kernels)
for kind in ("fp8", "block_fp8"):  # which vLLM asks as it is imported
    setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{kind}", lambda _: True)

from vllm.platforms.cuda import NonNvmlCudaPlatform  # noqa: E402
from vllm.platforms.interface import DeviceCapability  # noqa: E402


class H100(NonNvmlCudaPlatform):
    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(9, 0)

    @classmethod
    def get_device_name(cls, device_id=0):
        return "NVIDIA H100 80GB HBM3"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 80 << 30

    @classmethod
    def device_count(cls):
        return 8

    @classmethod
    def is_pin_memory_available(cls):
        return False
