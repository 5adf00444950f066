"""Finds the GPUs and pins the process to one. It asks NVML, which starts no CUDA context."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace

import pynvml

from encoderq_worker.core.errors import StartupError

#: 13.0, as CUDA writes it.
MIN_CUDA_VERSION = 13_000


@dataclass(frozen=True)
class Gpu:
    """A whole GPU, or one MIG slice of it."""

    #: In the order of `nvidia-smi -L`, unless CUDA_VISIBLE_DEVICES gives a list of its own.
    index: int
    uuid: str
    name: str
    compute_capability: int
    #: With tensor parallelism, those of the other ranks.
    peers: tuple["Gpu", ...] = ()
    #: The newest that its driver can run.
    cuda_version: int = MIN_CUDA_VERSION

    @property
    def is_mig(self) -> bool:
        return self.uuid.startswith("MIG-")


def visible_gpus() -> list[Gpu]:
    """A GPU in MIG mode cannot be used whole, so its slices stand in its place."""
    try:
        pynvml.nvmlInit()
        parts = {gpu: _parts(gpu) for gpu in map(_describe, range(pynvml.nvmlDeviceGetCount()))}
    except pynvml.NVMLError:
        return []
    usable = [part for each in parts.values() for part in each]
    if (allowed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # A part still has the index of its whole GPU, whose UUID names all of its parts too.
        usable = [
            part
            for word in map(str.strip, allowed.split(","))
            for gpu, each in parts.items()
            for part in (each if _matching([gpu], word) else _matching(each, word))
        ]
    return [replace(gpu, index=index) for index, gpu in enumerate(usable)]


def choose(gpus: list[Gpu], wanted: str | None) -> Gpu:
    """Pick the GPU by its index, its UUID or the start of one. By default the first."""
    if not gpus:
        raise StartupError("no NVIDIA GPU is visible")
    found = _matching(gpus, wanted or "0")
    if len(found) != 1:
        known = "; ".join(f"{gpu.index}: {gpu.name}, {gpu.uuid}" for gpu in gpus)
        raise StartupError(f"--gpu {wanted} does not name exactly one of these: {known}")
    return found[0]


def groups(gpus: list[Gpu], wanted: str | None, size: int) -> list[Gpu]:
    """Rank 0's GPU of each group of `size` that `--gpu` names: by default, only the first."""
    if not gpus:
        raise StartupError("no NVIDIA GPU is visible")
    if wanted in (None, "all"):
        chosen = gpus[: len(gpus) // size * size if wanted else size]
        if len(chosen) < size:
            raise StartupError(
                f"--tensor-parallel-size is {size}, and {len(gpus)} GPU(s) are visible"
            )
    else:
        chosen = [choose(gpus, word.strip()) for word in (wanted or "0").split(",") if word]
        if not chosen or len(chosen) % size:
            message = f"--gpu names {len(chosen)} GPU(s), and each worker needs {size}"
            raise StartupError(f"{message} (--tensor-parallel-size)")
    starts = range(0, len(chosen), size)
    found = [replace(chosen[n], peers=tuple(chosen[n + 1 : n + size])) for n in starts]
    return list(dict.fromkeys(found))


def pin(gpu: Gpu) -> None:
    """Make this GPU device 0, and hide all but its peers. Call it before the first CUDA call."""
    visible = dict.fromkeys(each.uuid for each in (gpu, *gpu.peers))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible)


def _matching(gpus: list[Gpu], word: str) -> list[Gpu]:
    is_uuid = word.startswith(("GPU-", "MIG-"))
    return [
        gpu for gpu in gpus if (gpu.uuid.startswith(word) if is_uuid else str(gpu.index) == word)
    ]


def _describe(index: int) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
    # This version asks the CUDA library itself, and so sees a forward-compatibility package.
    cuda_version = pynvml.nvmlSystemGetCudaDriverVersion_v2()
    return Gpu(index, uuid, name, 10 * major + minor, cuda_version=cuda_version)


def _parts(gpu: Gpu) -> list[Gpu]:
    """The GPU itself, or in MIG mode those of its slices that this process may use."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(gpu.index)
    try:
        mode, _ = pynvml.nvmlDeviceGetMigMode(handle)
    except pynvml.NVMLError:  # most kinds of GPU have no such mode
        return [gpu]
    if mode != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [gpu]
    slices = []
    for place in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        # A place may be empty, or hold another container's slice.
        with suppress(pynvml.NVMLError):
            part = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, place)
            uuid, name = pynvml.nvmlDeviceGetUUID(part), pynvml.nvmlDeviceGetName(part)
            slices.append(replace(gpu, uuid=uuid, name=name))
    return slices
