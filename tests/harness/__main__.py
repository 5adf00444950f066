"""The long run. It prints its ledger's totals, and exits non-zero if anything is wrong."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from tests.harness.run import Plan, run
from tests.support.models import write_tiny_model

parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the workers.")
parser.add_argument("--model", type=Path, help="a folder; by default a model that does nothing")
for name, default in vars(Plan()).items():
    parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
given, worker_flags = parser.parse_known_args()

with tempfile.TemporaryDirectory() as temporary:
    folder, settings = Path(temporary), vars(given)
    model = settings.pop("model") or write_tiny_model(folder / "nothing", layers=0)
    totals = run(Plan(**settings), folder, model, *worker_flags)
sys.stdout.write(json.dumps(totals, indent=2) + "\n")
sys.exit(bool(totals["wrong"]))
