import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from encoderq_worker.backends import measure
from tests.support.models import write_saved_model


def profile(*arguments):
    command = [sys.executable, "-m", "encoderq_ops", "profile", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture
def texts(tmp_path):
    (tmp_path / "texts.txt").write_text("a b c\na b c d e\n")
    return tmp_path / "texts.txt"


def test_profile_counts_real_tokens(tiny, texts):
    figures = json.loads(profile(tiny, texts, "--json", "--seconds", 0.1).stdout)
    assert figures["batch_tokens"] == 12
    assert figures["tokens_per_s"] == pytest.approx(6 * figures["texts_per_s"])
    assert bool(figures["ops"]) == (figures["backend"] != "cpu")


@pytest.mark.slow
def test_profile_prints_for_a_reader(tiny, texts):
    assert "Engine alone: " in profile(tiny, texts, "--seconds", 0.1).stdout


def test_profile_refuses_in_one_line(tiny, texts):
    result = profile(tiny, texts, "--precision", "fp8", "--matmul", "tensorrt")
    assert result.returncode == 1
    assert result.stderr.startswith("Error: --precision fp8 does not run through TensorRT")


@pytest.mark.slow
def test_profile_runs_a_head_only_where_there_is_one(tiny, texts, tmp_path):
    tagger = write_saved_model("bert-tagger", tmp_path)
    assert "Engine alone: " in profile(tagger, texts, "--head", "--seconds", 0.1).stdout
    assert "tiny has neither" in profile(tiny, texts, "--head").stderr


def test_full_batches_keep_both_limits():
    backend = SimpleNamespace(max_num_tokens=10, max_batch_size=3)
    texts = [np.zeros(length, np.int32) for length in (4, 6, 1, 1, 1, 1, 10)]
    lengths = [np.diff(x.offsets).tolist() for x in measure.full_batches(backend, texts)]
    assert lengths == [[4, 6], [1, 1, 1], [1], [10]]
