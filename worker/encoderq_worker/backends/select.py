"""Chooses a model's back end, and has it built, checked and warm."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec

import structlog

from encoderq_kernels import sources
from encoderq_worker.backends import check, devices
from encoderq_worker.backends.base import Backend
from encoderq_worker.backends.cpu.backend import CpuBackend, CpuEncoder
from encoderq_worker.backends.seq2seq import check as decoder_check
from encoderq_worker.backends.seq2seq.base import DecoderBackend
from encoderq_worker.backends.seq2seq.cpu import CpuDecoder
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.core.errors import StartupError
from encoderq_worker.models.network import Attention, Network
from encoderq_worker.models.spec import ModelSpec, load_network, load_stacks
from encoderq_worker.models.stacks import GenerationConfig, Stacks
from encoderq_worker.models.tokenization.tokenizer import Tokenizer

log = structlog.get_logger()

# A live request waits behind two batches, so while live work arrives each lasts about this long.
_CAPPED_BATCH_S = 0.003
# Where even the smallest batch takes longer, as with streamed weights, this much more is allowed.
_CAPPED_OVER_SMALLEST = 1.25
_LEAST_CAPPED_TOKENS = 512

_LIBRARIES = {
    "tensorrt": ("TensorRT", ["tensorrt_rtx", "tensorrt"]),
    "cublaslt": ("nvmath-python", ["nvmath"]),
}


def find_gpu(config: WorkerConfig) -> devices.Gpu | str:
    """The GPU, with the process pinned to it, or why none is used."""
    if config.precision == "fp8" and config.matmul == "tensorrt":
        raise StartupError("--precision fp8 runs through cuBLASLt; leave out --matmul tensorrt")
    if not 0 <= config.gpu_weights_percent <= 100:
        raise StartupError("--gpu-weights-percent must be from 0 to 100")
    if config.backend == "cpu":
        if asked := _gpu_flag(config):
            raise StartupError(f"{asked} and --backend cpu contradict each other")
        return "--backend cpu was asked for"
    if not (gpus := devices.visible_gpus()):
        return _fall_back(config, "no NVIDIA GPU is visible")
    gpu = devices.choose(gpus, config.gpu)
    library, modules = _LIBRARIES[_matmul(config)]
    if not (find_spec("cupy") and any(map(find_spec, modules))):
        return _fall_back(config, f"CuPy or {library} is missing; install encoderq's gpu extra")
    if gpu.compute_capability < sources.MIN_COMPUTE_CAPABILITY:
        return _fall_back(config, f"the {gpu.name} is older than compute capability 8.0")
    if config.precision == "fp8" and gpu.compute_capability < sources.FP8_COMPUTE_CAPABILITY:
        raise StartupError(
            f"the {gpu.name} has no FP8, which came with compute capability 8.9 (Ada and Hopper); "
            "use --precision fp16"
        )
    devices.pin(gpu)
    return gpu


def open_backend(
    spec: ModelSpec, tokenizer: Tokenizer, config: WorkerConfig, gpu: devices.Gpu | str
) -> Backend:
    _check_batch_size(spec, config)
    network = load_network(spec)
    if _takes_gpu(spec, config, gpu, _obstacle(network), _matmul(config), config.precision):
        return _open_gpu(spec, network, tokenizer, config)
    return CpuBackend(spec, network, config.max_batch_size, config.max_num_tokens)


def open_decoder(
    spec: ModelSpec, tokenizer: Tokenizer, config: WorkerConfig, gpu: devices.Gpu | str
) -> DecoderBackend:
    """Open the back end of an encoder-decoder."""
    _check_batch_size(spec, config)
    model, search = load_stacks(spec)
    if _takes_gpu(spec, config, gpu, decoder_check.obstacle(model), "cuda", "fp16"):
        return _open_gpu_decoder(spec, model, search, tokenizer, config)
    return CpuDecoder(model, search, spec.max_tokens, config)


def _takes_gpu(
    spec: ModelSpec,
    config: WorkerConfig,
    gpu: devices.Gpu | str,
    obstacle: str | None,
    backend: str,
    precision: str,
) -> bool:
    """Logs the choice and its reason."""
    if isinstance(gpu, str):
        why = gpu
    elif obstacle:
        why = _fall_back(config, obstacle)
    else:
        why = f"GPU {gpu.index} is usable: {gpu.name}, {gpu.uuid}"
        log.info("chose a back end", model=spec.name, backend=backend, precision=precision, why=why)
        return True
    log.info("chose a back end", model=spec.name, backend="cpu", why=why)
    return False


def _check_batch_size(spec: ModelSpec, config: WorkerConfig) -> None:
    if config.max_num_tokens is not None and config.max_num_tokens < spec.max_tokens:
        raise StartupError(f"--max-num-tokens must hold one whole text: {spec.max_tokens} or more")


def _matmul(config: WorkerConfig) -> str:
    if config.matmul == "auto":
        return "cublaslt" if config.precision == "fp8" else "tensorrt"
    return config.matmul


def _gpu_flag(config: WorkerConfig) -> str | None:
    """A flag that was given, and that only a GPU can honour."""
    given = {
        "--gpu": config.gpu is not None,
        f"--matmul {config.matmul}": config.matmul != "auto",
        "--precision fp8": config.precision == "fp8",
        "--gpu-weights-percent": config.gpu_weights_percent < 100,
    }
    return next((flag for flag, is_given in given.items() if is_given), None)


def _fall_back(config: WorkerConfig, why: str) -> str:
    if asked := _gpu_flag(config):
        raise StartupError(
            f"the GPU path cannot be used: {why}. Without {asked}, --backend cpu needs no GPU"
        )
    if config.backend == "tensorrt":
        raise StartupError(f"the GPU path cannot be used: {why}. --backend cpu needs no GPU")
    return why


def _obstacle(network: Network) -> str | None:
    for op in network.ops:
        if (
            isinstance(op, Attention)
            and (size := op.out.width // op.heads) not in sources.HEAD_SIZES
        ):
            return f"the model's head size is {size}, and the kernels have {sources.HEAD_SIZES}"
    widths = [network.input.width, *(op.out.width for op in network.ops)]
    if any(width % sources.WIDTH_MULTIPLE for width in widths) or widths[0] > sources.MAX_WIDTH:
        return "the kernels need widths that are multiples of 8, and a hidden size up to 4,096"
    return None


def _open_gpu(
    spec: ModelSpec, network: Network, tokenizer: Tokenizer, config: WorkerConfig
) -> Backend:
    from encoderq_worker.backends.cuda.backend import open_gpu

    with ThreadPoolExecutor(1) as thread:
        reference = thread.submit(CpuEncoder, spec, network)
        backend = open_gpu(spec, network, config, _matmul(config))
    probes, _ = tokenizer.encode(check.PROBE_TEXTS)
    seconds = check.check_buckets(
        backend, backend.buckets, reference.result(), probes, config.precision
    )
    # A plain checkpoint is served for its vectors, and its large head waits until it is wanted.
    if network.token_head and not {"embed", "embed_sparse"} <= set(spec.tasks):
        check.check_token_head(backend, reference.result(), probes, config.precision)
    limit = max(_CAPPED_BATCH_S, _CAPPED_OVER_SMALLEST * min(seconds.values()))
    capped = [tokens for tokens in backend.buckets if seconds[tokens] <= limit]
    # A text that is longer than this runs alone.
    backend.capped_num_tokens = max([min(spec.max_tokens, _LEAST_CAPPED_TOKENS), *capped])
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
