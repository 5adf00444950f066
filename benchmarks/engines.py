"""Times each way to run a BERT's engine alone, and packed PyTorch, in one run on one GPU.

    python benchmarks/engines.py MODEL TEXTS.jsonl --peer-python /path/to/python

MODEL is an id or a folder. The peer's Python needs PyTorch and transformers. They take turns, each
in a process of its own, and nothing else may use the GPU meanwhile. The peer runs at its best of
three batch sizes. Ours is the default, unless ENCODERQ_MAX_NUM_TOKENS gives another.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from encoderq_worker import ModelSpec

PEER = "packed PyTorch"
WAYS = {
    "auto": [],
    "tensorrt": ["--matmul", "tensorrt"],
    "cublaslt": ["--matmul", "cublaslt"],
    "fp8": ["--precision", "fp8"],
    "weights-50": ["--gpu-weights-percent", "50"],
    "weights-0": ["--gpu-weights-percent", "0"],
}


def figures_of(command: list[object], environment: dict[str, str]) -> dict[str, Any] | None:
    """None if it fails. Its reason is on stderr, and the others still run."""
    finished = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, env=environment, check=False
    )
    return None if finished.returncode else json.loads(finished.stdout.splitlines()[-1])


def row(name: str, figures: dict[str, Any] | None, peer: dict[str, Any] | None) -> str:
    if figures is None:
        return f"| {name} | failed | | |\n"
    rate = figures["tokens_per_s"]
    ratio = f"{rate / peer['tokens_per_s']:.2f}" if peer else ""
    memory = f"{figures['memory_bytes'] / 1e9:.2f}" if "memory_bytes" in figures else ""
    return f"| {name} | {rate:,.0f} | {ratio} | {memory} |\n"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("texts", help="JSON Lines with a `text` field")
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--seconds", type=float, default=3.0, help="for each setting")
    parser.add_argument("--out", type=Path, help="a JSON file for every figure, steps included")
    given = parser.parse_args()

    spec = ModelSpec.load(given.model)
    work = [given.texts, "--seconds", given.seconds]
    peer = [given.peer_python, Path(__file__).parent / "peers" / "packed_torch.py", spec.folder]
    profile = [sys.executable, "-m", "encoderq_ops", "profile", given.model, *work, "--json"]
    # The peer's transformers cannot use our version of tokenizers.
    apart = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    runs = {PEER: ([*peer, *work, "--max-tokens", spec.max_tokens], apart)}
    runs |= {way: ([*profile, *WAYS[way]], dict(os.environ)) for way in given.ways}

    results = {}
    sys.stdout.write("| Engine | Tokens/s | Ratio | GPU memory, GB |\n|---|---|---|---|\n")
    for name, run in runs.items():
        results[name] = figures_of(*run)
        sys.stdout.write(row(name, results[name], results[PEER]))
        sys.stdout.flush()
        if given.out:
            given.out.write_text(json.dumps(results))
    sys.exit(None in results.values())


if __name__ == "__main__":
    main()
