"""Weights reach the GPU whole by every way, and a second start repeats no slow work."""

import hashlib
import os
from importlib.util import find_spec

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from encoderq_worker import ModelSpec
from encoderq_worker.backends.check import Expected
from encoderq_worker.backends.cpu.backend import CpuEncoder
from encoderq_worker.backends.cuda import direct_storage
from encoderq_worker.models import files
from encoderq_worker.models.loading import load_network
from encoderq_worker.models.weights import Weights, stacked

SHAPE = 3001, 1000


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """References and their values. Each matrix is several pieces, and starts at an odd place."""
    folder, values = tmp_path_factory.mktemp("weights"), np.random.default_rng(0).normal(size=SHAPE)
    tensors = {"bf16": values.astype(ml_dtypes.bfloat16), "fp32": np.float32(values)}
    save_file(tensors, folder / "model.safetensors")
    bf16, fp32 = (Weights(folder).matrix(name, *SHAPE) for name in tensors)
    half, whole = tensors.values()
    return [
        (bf16.astype(half.dtype), half),
        (stacked([bf16[5:9], bf16[2000:]]).astype(half.dtype), np.vstack([half[5:9], half[2000:]])),
        (bf16.columns(16, 520)[7:].astype(half.dtype), half[7:, 16:520]),
        ((fp32 * 0.5).astype(np.float16), np.float16(whole * 0.5)),
    ]


def test_pieces_cover_a_reference_in_order(stored):
    for reference, expected in stored:
        pieces = list(reference.pieces(100_000))
        assert max(piece.nbytes for piece in pieces) <= 100_000
        assert np.vstack(list(map(np.asarray, pieces))).tobytes() == expected.tobytes()


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["default", "direct", "emulated"])
def test_every_loader_gives_the_same_bytes(stored, monkeypatch, way):
    from encoderq_worker.backends.cuda.loader import Loader

    if way == "emulated":
        monkeypatch.setenv("KVIKIO_COMPAT_MODE", "ON")
    with Loader(direct=way != "default") as loader:
        arrays = loader.upload([reference for reference, _ in stored])
    assert [x.get().tobytes() for x in arrays] == [x.tobytes() for _, x in stored]
    if way == "emulated":
        assert ("KvikIO's compatibility mode" in loader.bytes) == bool(find_spec("kvikio"))


def test_a_library_that_ends_its_process_only_fails_the_trial(stored, tmp_path, monkeypatch):
    (tmp_path / "kvikio.py").write_text("import os; os.kill(os.getpid(), 9)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}")
    reference = stored[0][0]
    assert "ended with -9" in direct_storage.why_not(reference.parts[0].file.path)
    assert not direct_storage.Reader().can_read(reference)


def test_a_file_is_hashed_again_only_if_it_has_changed(tmp_path, monkeypatch):
    hashed, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *x: hashed.append(1) or file_digest(*x))
    monkeypatch.setitem(files._DIGESTS, "cache", tmp_path / "cache")
    (path := tmp_path / "weights").write_bytes(bytes(1 << 24))
    first = files.digest([path])
    assert not (tmp_path / "cache").exists()  # it may still be being written
    monkeypatch.setattr(files, "_SETTLED_S", -1)
    assert [files.digest([path]), files.digest([path]), len(hashed)] == [first, first, 2]

    next((tmp_path / "cache").iterdir()).write_bytes(b"damaged")
    assert files.digest([path]) == first
    before = path.stat()
    with path.open("r+b") as file:
        file.write(b"x")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert files.digest([path]) != first


def test_the_cpus_answers_for_the_probes_are_kept(tiny, tmp_path, monkeypatch):
    spec, probes = ModelSpec.load(tiny), [np.int32([2, 20, 3])]
    reference = CpuEncoder(spec, load_network(spec), from_files=True)
    first = Expected(reference, probes, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(reference, "forward", None)
        second = Expected(reference, probes, tmp_path)
    np.testing.assert_array_equal(first.pooled, second.pooled)
    assert [first.renew(), second.renew(), second.renew()] == [False, True, False]
