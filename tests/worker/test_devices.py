"""Which GPUs a worker finds. NVML is faked, since no test machine has MIG slices."""

import pynvml
import pytest

from encoderq_worker import StartupError, WorkerConfig
from encoderq_worker.backends import devices, select

#: Each GPU's slices by their place, or None where it has no MIG mode.
MACHINE = {"GPU-aa": None, "GPU-bb": {0: "MIG-b0", 3: "MIG-b3"}, "GPU-cc": {}, "GPU-dd": None}


@pytest.fixture
def machine(monkeypatch):
    def mig_mode(uuid):
        if MACHINE[uuid] is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [pynvml.NVML_DEVICE_MIG_ENABLE] * 2

    def mig_slice(uuid, place):
        if place not in MACHINE[uuid]:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return MACHINE[uuid][place]

    calls = {
        "Init": lambda: None,
        "SystemGetCudaDriverVersion_v2": lambda: 13_020,
        "DeviceGetCount": MACHINE.__len__,
        "DeviceGetHandleByIndex": list(MACHINE).__getitem__,
        "DeviceGetCudaComputeCapability": lambda _: (9, 0),
        "DeviceGetUUID": str,
        "DeviceGetName": lambda uuid: "H100 MIG 1g.10gb" if "MIG" in uuid else "H100",
        "DeviceGetMigMode": mig_mode,
        "DeviceGetMaxMigDeviceCount": lambda _: 7,
        "DeviceGetMigDeviceHandleByIndex": mig_slice,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", call)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        (None, ["GPU-aa", "MIG-b0", "MIG-b3", "GPU-dd"]),
        ("3, 0", ["GPU-dd", "GPU-aa"]),
        ("MIG-b3", ["MIG-b3"]),
        ("1", ["MIG-b0", "MIG-b3"]),
        ("GPU-bb,GPU-a", ["MIG-b0", "MIG-b3", "GPU-aa"]),
        ("2", []),
        ("", []),
    ],
)
def test_slices_stand_in_place_of_their_gpu(machine, monkeypatch, allowed, expected):
    if allowed is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed)
    assert [(x.index, x.uuid) for x in devices.visible_gpus()] == list(enumerate(expected))


def test_a_gpu_is_chosen_by_index_or_uuid(machine):
    gpus = devices.visible_gpus()
    assert devices.choose(gpus, None) == gpus[0]
    assert devices.choose(gpus, "2") == devices.choose(gpus, "MIG-b3") == gpus[2]
    assert devices.choose(gpus, "GPU-d") == gpus[3]
    for wanted in ("4", "GPU-", "GPU-bb"):
        with pytest.raises(StartupError, match=r"1: H100 MIG 1g\.10gb, MIG-b0"):
            devices.choose(gpus, wanted)


def test_slices_cannot_be_ranks(machine):
    with pytest.raises(StartupError, match="needs whole GPUs"):
        select.find_gpu(WorkerConfig(gpu="1,2", tensor_parallel_size=2))
