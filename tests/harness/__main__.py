"""The long run through kills of workers and restarts of Redis."""

from tests.harness import command_line
from tests.harness.run import Plan, run

command_line.main(__doc__, Plan, run)
