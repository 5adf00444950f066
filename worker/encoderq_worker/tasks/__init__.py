"""The tasks. Each checks its own fields, and shapes the model's output into its result."""

from collections.abc import Callable, Mapping

from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.request import Work
from encoderq_worker.tasks.embed import Embed
from encoderq_worker.tasks.encode import Encode
from encoderq_worker.tasks.fields import Fields

TASKS: dict[str, Callable[[Fields], Work]] = {
    "embed": Embed,
    "encode": Encode,
}


def tasks_of(_spec: ModelSpec) -> Mapping[str, Callable[[Fields], Work]]:
    """The tasks that a model can do."""
    return TASKS
