"""Runs a harness from the command line. It prints the totals, and exits with 1 if any is wrong."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from tests.support.models import write_tiny_model


def main(description, plan_class, run):
    parser = argparse.ArgumentParser(
        description=description, epilog="Other flags go to the workers."
    )
    parser.add_argument("--model", type=Path, help="a folder; by default a model that does nothing")
    for name, default in vars(plan_class()).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    given, worker_flags = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as temporary:
        folder, settings = Path(temporary), vars(given)
        model = settings.pop("model") or write_tiny_model(folder / "nothing", layers=0)
        totals = run(plan_class(**settings), folder, model, *worker_flags)
    sys.stdout.write(json.dumps(totals, indent=2) + "\n")
    sys.exit(bool(totals["wrong"]))
