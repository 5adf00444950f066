"""Finds the GPUs and pins the process to one. It asks NVML, which starts no CUDA context."""

import os
from dataclasses import dataclass, replace

import pynvml

from encoderq_worker.core.errors import StartupError


@dataclass(frozen=True)
class Gpu:
    #: As nvidia-smi counts, unless CUDA_VISIBLE_DEVICES gives a list of its own.
    index: int
    uuid: str
    name: str
    compute_capability: int
    #: With tensor parallelism, those of the other ranks.
    peers: tuple["Gpu", ...] = ()


def visible_gpus() -> list[Gpu]:
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        gpus = [_describe(index, handle) for index, handle in enumerate(handles)]
    except pynvml.NVMLError:
        return []
    if (allowed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    listed = [gpu for word in allowed.split(",") for gpu in _matching(gpus, word.strip())]
    return [replace(gpu, index=index) for index, gpu in enumerate(listed)]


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
    is_uuid = word.startswith("GPU-")
    return [
        gpu for gpu in gpus if (gpu.uuid.startswith(word) if is_uuid else str(gpu.index) == word)
    ]


def _describe(index: int, handle: object) -> Gpu:
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
    return Gpu(index, uuid, name, 10 * major + minor)
