import os
import sys

import pytest

from batchmill.config import ModelConfig, ServiceConfig
from batchmill.config.model import Replicas
from batchmill.protocol import ServiceError
from batchmill_router import autoscale
from batchmill_router.local import host
from batchmill_router.local.gpus import (
    Gpu,
    environment_without,
    free_and_busy,
    gpus_to_leave_out,
    memory_share,
    read_driver,
    visible_ids,
)
from batchmill_router.local.launcher import HostConfig, HostStatus
from batchmill_router.ray_internals import nvml_bindings

GIB = 2**30


@pytest.fixture
def machine(monkeypatch):
    """Three GPUs behind the real bindings, in place of the driver's C library."""
    nvml = nvml_bindings()
    free = [79 * GIB, 20 * GIB, None]

    def put(pointer, value):
        pointer._obj.value = value

    def memory(gpu, info):
        if free[gpu] is None:
            return nvml.NVML_ERROR_NOT_SUPPORTED
        info._obj.total, info._obj.reserved, info._obj.free = 80 * GIB, GIB, free[gpu]

    def text(value):
        return lambda *arguments: setattr(arguments[-2], "value", value)

    library = {
        "nvmlInitWithFlags": lambda flags: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetCudaDriverVersion": lambda version: put(version, 13010),
        "nvmlSystemGetDriverVersion": text(b"590.44"),
        "nvmlDeviceGetCount_v2": lambda count: put(count, 3),
        "nvmlDeviceGetName": text(b"H100"),
        "nvmlDeviceGetMemoryInfo_v2": memory,
    }
    monkeypatch.setattr(nvml.pynvml, "_LoadNvmlLibrary", lambda: None)
    monkeypatch.setattr(
        nvml.pynvml, "_nvmlGetFunctionPointer", lambda name: lambda *a: library[name](*a) or 0
    )
    monkeypatch.setattr(nvml, "nvmlDeviceGetHandleByIndex", int)
    monkeypatch.setattr(nvml, "nvmlDeviceGetHandleByUUID", {"GPU-b": 1}.get)
    return library


def test_the_driver_tells_its_cuda_and_each_visible_gpu(machine):
    driver = read_driver(None)
    assert (driver.version, driver.cuda) == ("590.44", (13, 1))
    assert list(map(str, driver.gpus)) == [
        "GPU 0 (H100, 79.0 of 79.0 GiB free)",
        "GPU 1 (H100, 20.0 of 79.0 GiB free)",
        "GPU 2 (H100)",
    ]
    assert read_driver("GPU-b").gpus == [Gpu("GPU-b", "H100", 79 * GIB, 20 * GIB)]


def test_a_driver_that_does_not_answer_is_an_error_with_advice(machine):
    machine["nvmlInitWithFlags"] = lambda flags: nvml_bindings().NVML_ERROR_DRIVER_NOT_LOADED
    with pytest.raises(ServiceError, match=r"Driver Not Loaded.*nvidia-smi"):
        read_driver(None)


@pytest.mark.parametrize(
    ("visible", "ids"),
    [
        (None, ["0", "1", "2"]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("2, 0", ["2", "0"]),
        ("1,7,0", ["1"]),
        ("MIG-a,GPU-b", ["MIG-a", "GPU-b"]),
    ],
)
def test_the_visible_gpus_are_those_that_cuda_would_use(visible, ids):
    assert visible_ids(visible, 3) == ids


def test_a_gpu_is_busy_if_vllm_would_refuse_it_for_any_of_the_models():
    idle, half, untold = Gpu("0", "", 100, 99), Gpu("1", "", 100, 50), Gpu("2", "", 0, 0)
    modest = ModelConfig("m", engine={"gpu_memory_utilization": 0.4})
    every = [idle, half, untold]
    assert free_and_busy(every, memory_share([modest])) == (every, [])
    assert free_and_busy(every, memory_share([modest, ModelConfig("m")])) == (
        [idle, untold],
        [half],
    )


IDLE, BUSY = Gpu("0", "H100", 80 * GIB, 79 * GIB), Gpu("1", "H100", 80 * GIB, 20 * GIB)


def test_a_busy_gpu_is_left_out_unless_the_models_cannot_do_without_it():
    narrow, wide = ({"m": ModelConfig("m", {"tensor_parallel_size": n})} for n in (1, 2))
    assert gpus_to_leave_out([IDLE, BUSY], narrow, scales=False) == [BUSY]
    with pytest.raises(ServiceError, match=r"92%.*GPU 1 \(H100, 20.0 of 80.0 GiB free\); stop"):
        gpus_to_leave_out([IDLE, BUSY], wide, scales=False)
    with pytest.raises(ServiceError, match=r"need 2 GPUs.*has 1"):
        gpus_to_leave_out([BUSY], wide, scales=False)


def test_a_service_that_loads_nothing_yet_starts_on_busy_gpus():
    asleep = {"m": ModelConfig("m", replicas=Replicas(min=0))}
    assert gpus_to_leave_out([BUSY], asleep, scales=True) == []
    with pytest.raises(ServiceError, match="too few GPUs are free"):
        gpus_to_leave_out([BUSY], asleep, scales=False)


def test_weights_that_another_process_holds_do_not_make_a_gpu_busy():
    assert BUSY.is_free(memory_share([ModelConfig("m", {"load_format": "ipc_cache"})]))


def test_a_users_list_of_gpus_keeps_its_order():
    assert environment_without([BUSY], [BUSY, IDLE], "1,0") == {"CUDA_VISIBLE_DEVICES": "0"}


def test_ray_counts_only_the_free_gpus_and_the_user_is_told(machine, monkeypatch):
    from ray._private.accelerators import NvidiaGPUAcceleratorManager as Nvidia

    monkeypatch.setattr(os, "environ", {})
    spec = HostConfig(ServiceConfig({"m": ModelConfig("m")}), "", "", "", None, None, False)
    monkeypatch.setattr(autoscale, "vllm_is_cpu_build", lambda: False)
    monkeypatch.setattr(host, "allow_slow_start", lambda _: sys.exit("Ray would start now"))
    reports = []
    with pytest.raises(SystemExit):
        host.start(spec, reports.append)
    assert reports == [HostStatus(busy_gpus=["GPU 1 (H100, 20.0 of 79.0 GiB free)"])]
    assert Nvidia.get_current_process_visible_accelerator_ids() == ["0", "2"]
    assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
