"""Other programs that are measured in the same run, while the workers are idle."""

import json
import subprocess
from collections.abc import Sequence

from encoderq import EncoderqError
from encoderq_ops.bench.measurements import Row


def run_peer(name: str, command: Sequence[str]) -> Row:
    """Its last line must be a JSON object, with such figures as `texts_per_s` or `p50_ms`."""
    try:
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        return {**json.loads(output.splitlines()[-1]), "name": name}
    except (OSError, subprocess.CalledProcessError) as error:
        raise EncoderqError(f"{name} failed: {error}") from None
    except (IndexError, TypeError, ValueError):
        raise EncoderqError(f"the last line that {name} printed is not a JSON object") from None
