"""Chooses a model's back end, and has it built, checked and warm."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from typing import Literal

import structlog

from encoderq_kernels import sources
from encoderq_worker.backends import check, devices
from encoderq_worker.backends.base import Backend
from encoderq_worker.backends.cpu.backend import CpuBackend, CpuEncoder
from encoderq_worker.backends.ranks import Ranks
from encoderq_worker.backends.seq2seq import check as decoder_check
from encoderq_worker.backends.seq2seq.base import DecoderBackend
from encoderq_worker.backends.seq2seq.cpu import CpuDecoder
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.core.errors import StartupError
from encoderq_worker.models.loading import load_network, load_stacks
from encoderq_worker.models.network import Attention, Network
from encoderq_worker.models.sharding import shard
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.models.stacks import GenerationConfig, Stacks
from encoderq_worker.models.tokenization.tokenizer import Tokenizer

log = structlog.get_logger()

# A live request waits behind two batches, so while live work arrives each lasts about this long.
_CAPPED_BATCH_S = 0.003
# A priority batch waits for a kernel of another batch before each of its own, so a deep model's
# takes about a third as long as the batch that it overtakes. That one lasts at most this long.
_OVERTAKEN_BATCH_S = 0.01
# Where even the smallest batch takes longer, as with streamed weights, this much more is allowed.
_CAPPED_OVER_SMALLEST = 1.25
_LEAST_CAPPED_TOKENS = 512

_PACKAGES = {"tensorrt": ["tensorrt_rtx", "tensorrt"], "cublaslt": ["nvmath"]}
_PACKAGES["auto"] = [*_PACKAGES["tensorrt"], *_PACKAGES["cublaslt"]]


def find_gpu(config: WorkerConfig) -> devices.Gpu | str:
    """The GPU, with the process pinned to it, or why none is used."""
    if config.precision == "fp8" and config.matmul == "tensorrt":
        raise StartupError(
            "--precision fp8 does not run through TensorRT; leave out --matmul tensorrt"
        )
    if not 0 <= config.gpu_weights_percent <= 100:
        raise StartupError("--gpu-weights-percent must be from 0 to 100")
    if config.tensor_parallel_size > 1:
        _refuse_beside_ranks(config)
    if cpu_flag := _cpu_flag(config):
        if asked := _gpu_flags(config) or (config.backend == "tensorrt" and "--backend tensorrt"):
            raise StartupError(f"{asked} and {cpu_flag} contradict each other")
        return f"{cpu_flag} was asked for"
    if not (gpus := devices.visible_gpus()):
        return _fall_back(config, "no NVIDIA GPU is visible")
    gpu = _first_rank(gpus, config)
    if why := _unusable(gpu, config):
        return _fall_back(config, why)
    if config.precision == "fp8" and gpu.compute_capability < sources.FP8_COMPUTE_CAPABILITY:
        raise StartupError(
            f"the {gpu.name} has no FP8, which came with compute capability 8.9 (Ada and Hopper); "
            "leave out --precision fp8"
        )
    devices.pin(gpu)
    return gpu


def open_backend(
    spec: ModelSpec,
    tokenizer: Tokenizer,
    config: WorkerConfig,
    gpu: devices.Gpu | str,
    ranks: Ranks | None = None,
) -> Backend:
    network = load_network(spec)
    own = shard(network, 0, config.tensor_parallel_size) if ranks else network
    may_share = spec.scores_last_token and network.can_share_prefixes
    resolved = replace(
        config,
        precision=spec.architecture.precision if config.precision == "auto" else config.precision,
        matmul=_matmul(config),
        share_prefixes=config.share_prefixes and may_share,
    )
    if _takes_gpu(spec, config, gpu, _obstacle(own), resolved.precision):
        try:
            return _open_gpu(spec, network, own, tokenizer, resolved, ranks)
        except check.Disagreement as error:
            raise StartupError(f"{error}. {_advice(resolved.precision, config)}") from None
    return _open_cpu(spec, network, tokenizer, resolved)


def open_decoder(
    spec: ModelSpec, tokenizer: Tokenizer, config: WorkerConfig, gpu: devices.Gpu | str
) -> DecoderBackend:
    """Open the back end of an encoder-decoder."""
    if config.tensor_parallel_size > 1:
        raise StartupError(f"{spec.name} is an encoder-decoder; leave out --tensor-parallel-size")
    _check_batch_size(spec, config)
    model, search = load_stacks(spec)
    if _takes_gpu(spec, config, gpu, decoder_check.obstacle(model), "fp16"):
        try:
            return _open_gpu_decoder(spec, model, search, tokenizer, config)
        except check.Disagreement as error:
            raise StartupError(
                f"{error}. The model may overflow FP16. {_on_the_cpu(config)}"
            ) from None
    return CpuDecoder(model, search, spec.max_tokens, config)


def closing_backends(gpu: devices.Gpu | str) -> AbstractContextManager[None]:
    """Around dropping the last reference to a back end, which gives back its memory and threads."""
    if isinstance(gpu, str):
        return nullcontext()
    from encoderq_worker.backends.cuda.calls import returning_memory

    return returning_memory()


def _takes_gpu(
    spec: ModelSpec,
    config: WorkerConfig,
    gpu: devices.Gpu | str,
    obstacle: str | None,
    precision: str,
) -> bool:
    """Whether a model goes to the GPU. It logs the choice and its reason."""
    why_not = gpu if isinstance(gpu, str) else obstacle
    may_fall_back = spec.architecture.falls_back or _cpu_flag(config)
    if why_not and not may_fall_back and (not isinstance(gpu, str) or devices.visible_gpus()):
        raise StartupError(f"{spec.name} cannot use this GPU: {why_not}. {_on_the_cpu(config)}")
    if isinstance(gpu, str):
        why = gpu
    elif obstacle:
        why = _fall_back(config, obstacle)
    else:
        why = f"GPU {gpu.index} is usable: {gpu.name}, {gpu.uuid}"
        log.info("chose a back end", model=spec.name, backend="cuda", precision=precision, why=why)
        return True
    log.info("chose a back end", model=spec.name, backend="cpu", why=why)
    if config.gpu_direct_storage:
        log.warning("--gpu-direct-storage is not used, since the model is on the CPU")
    return False


def _first_rank(gpus: list[devices.Gpu], config: WorkerConfig) -> devices.Gpu:
    gpu, *others = devices.groups(gpus, config.gpu, config.tensor_parallel_size)
    if others:
        raise StartupError(f"--gpu {config.gpu} names the GPUs of several workers; give one's")
    if gpu.peers and any(each.is_mig for each in (gpu, *gpu.peers)):
        raise StartupError("--tensor-parallel-size needs whole GPUs: NCCL cannot join MIG slices")
    if any(peer.name != gpu.name for peer in gpu.peers):
        raise StartupError(f"all ranks need the same kind of GPU as the first, the {gpu.name}")
    return gpu


def _unusable(gpu: devices.Gpu, config: WorkerConfig) -> str | None:
    if not (find_spec("cupy") and any(map(find_spec, _PACKAGES[_matmul(config)]))):
        return "the GPU's packages are missing; install encoderq's gpu extra"
    if gpu.compute_capability < sources.MIN_COMPUTE_CAPABILITY:
        return f"the {gpu.name} is older than compute capability 8.0"
    if gpu.cuda_version < devices.MIN_CUDA_VERSION:
        cuda = f"{gpu.cuda_version // 1000}.{gpu.cuda_version % 1000 // 10}"
        return f"the NVIDIA driver supports only CUDA {cuda}; install driver 580 or later"
    return None


def _refuse_beside_ranks(config: WorkerConfig) -> None:
    reasons = {
        "--precision fp8": (config.precision == "fp8", "its scales are those of whole layers"),
        "--gpu-weights-percent": (
            config.gpu_weights_percent < 100,
            "ranks do not stream their weights",
        ),
        "--allow-model": (config.allow_model, "ranks load their models together, at the start"),
    }
    for flag, (is_given, why) in reasons.items():
        if is_given:
            raise StartupError(f"--tensor-parallel-size does not combine with {flag}: {why}")


def _check_batch_size(spec: ModelSpec, config: WorkerConfig) -> None:
    if config.max_num_tokens is not None and config.max_num_tokens < spec.max_tokens:
        raise StartupError(f"--max-num-tokens must hold one whole text: {spec.max_tokens} or more")


def _matmul(config: WorkerConfig) -> Literal["auto", "tensorrt", "cublaslt"]:
    return "cublaslt" if config.precision == "fp8" else config.matmul


def _cpu_flag(config: WorkerConfig) -> str:
    """The flag that asks for the CPU, if one was given."""
    if config.backend == "cpu":
        return "--backend cpu"
    return "--precision int8" if config.precision == "int8" else ""


def _gpu_flags(config: WorkerConfig) -> str:
    """The flags that were given, and that only a GPU can honour."""
    given = {
        "--gpu": config.gpu is not None,
        f"--matmul {config.matmul}": config.matmul != "auto",
        "--precision fp8": config.precision == "fp8",
        "--gpu-weights-percent": config.gpu_weights_percent < 100,
        "--tensor-parallel-size": config.tensor_parallel_size > 1,
    }
    return ", ".join(flag for flag, is_given in given.items() if is_given)


def _on_the_cpu(config: WorkerConfig) -> str:
    """How to run on the CPU instead."""
    flags = _gpu_flags(config)
    advice = "To serve on the CPU, start the worker with --backend cpu"
    return f"{advice} and without {flags}" if flags else advice


def _advice(precision: str, config: WorkerConfig) -> str:
    """What to do about a model whose answers on the GPU are off."""
    if precision == "fp8":
        return "FP8 may be too coarse for this model; leave out --precision fp8"
    if precision == "fp16":
        return f"The model may overflow FP16, so try --precision bf16. {_on_the_cpu(config)}"
    return _on_the_cpu(config)


def _fall_back(config: WorkerConfig, why: str) -> str:
    if _gpu_flags(config) or config.backend == "tensorrt":
        raise StartupError(f"the GPU path cannot be used: {why}. {_on_the_cpu(config)}")
    return why


def _obstacle(network: Network) -> str | None:
    for op in network.ops:
        if isinstance(op, Attention) and (size := op.heads.size) not in sources.HEAD_SIZES:
            return f"the model's head size is {size}, and the kernels have {sources.HEAD_SIZES}"
    widths = [network.input.width, *(op.out.width for op in network.ops)]
    if any(width % sources.WIDTH_MULTIPLE for width in widths) or widths[0] > sources.MAX_WIDTH:
        return "the kernels need widths that are multiples of 8, and a hidden size up to 4,096"
    return None


def _open_cpu(
    spec: ModelSpec, network: Network, tokenizer: Tokenizer, config: WorkerConfig
) -> Backend:
    int8 = config.precision == "int8"
    backend = CpuBackend(
        spec, network, config.max_batch_size, config.max_num_tokens, int8, config.share_prefixes
    )
    if int8:
        probes, _ = tokenizer.encode(check.PROBE_TEXTS)
        try:
            check.check_int8(
                backend, check.Expected(CpuEncoder(spec, network, from_files=True), probes)
            )
        except check.Disagreement as error:
            message = f"{error}. 8 bits are too coarse for {spec.name}; leave out --precision int8"
            raise StartupError(message) from None
    return backend


def _open_gpu(
    spec: ModelSpec,
    network: Network,
    own: Network,
    tokenizer: Tokenizer,
    config: WorkerConfig,
    ranks: Ranks | None,
) -> Backend:
    """`own` is what this GPU runs: the whole network, or with `ranks` the first shard."""
    from encoderq_worker.backends.cuda.backend import open_gpu

    probes, _ = tokenizer.encode(check.PROBE_TEXTS)
    with ThreadPoolExecutor(1) as thread:
        reference = CpuEncoder(spec, network, from_files=True)
        expected = thread.submit(check.Expected, reference, probes, config.engine_cache)
        backend = (ranks.open if ranks else open_gpu)(spec, own, config)
    try:
        seconds = check.check_buckets(backend, backend.buckets, expected.result(), config.precision)
    except check.Disagreement:
        if not expected.result().renew():
            raise
        seconds = check.check_buckets(backend, backend.buckets, expected.result(), config.precision)
    if backend.shares_prefixes:
        check.check_prefixes(backend, expected.result(), config.precision)
    # A plain checkpoint is served for its vectors, and its large head waits until it is wanted.
    if network.token_head and not {"embed", "embed_sparse"} <= set(spec.tasks):
        check.check_token_head(backend, expected.result(), config.precision)
    # A text that is longer than this runs alone.
    least = min(spec.max_tokens, _LEAST_CAPPED_TOKENS, backend.max_num_tokens)

    def tokens_within(limit_s: float) -> int:
        limit_s = max(limit_s, _CAPPED_OVER_SMALLEST * min(seconds.values()))
        quick = (tokens for tokens in backend.buckets if seconds[tokens] <= limit_s)
        return min(max([least, *quick]), backend.max_num_tokens)

    backend.capped_num_tokens = tokens_within(_CAPPED_BATCH_S)
    backend.overtaken_num_tokens = tokens_within(_OVERTAKEN_BATCH_S)
    return backend


def _open_gpu_decoder(
    spec: ModelSpec,
    model: Stacks,
    search: GenerationConfig,
    tokenizer: Tokenizer,
    config: WorkerConfig,
) -> DecoderBackend:
    from encoderq_worker.backends.cuda.calls import opening
    from encoderq_worker.backends.seq2seq.gpu import GpuDecoder

    (text,), _ = tokenizer.encode(check.PROBE_TEXTS[-1:])
    small = replace(config, decoder_slots=1, max_num_tokens=None)
    reference = CpuDecoder(model, search, spec.max_tokens, small)
    with ThreadPoolExecutor(1) as thread, opening("--decoder-slots or --max-num-tokens"):
        expected = thread.submit(decoder_check.probe, reference, model, text)
        backend = GpuDecoder(model, search, spec.max_tokens, config)
        decoder_check.compare(decoder_check.probe(backend, model, text), expected.result())
    return backend
