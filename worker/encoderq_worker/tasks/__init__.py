"""The tasks. Each checks its own fields, and shapes the model's output into its result."""

from collections.abc import Mapping
from functools import cache

from encoderq.tasks import TASKS
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.tasks.base import TaskParams
from encoderq_worker.tasks.classify import Classify
from encoderq_worker.tasks.embed import Embed
from encoderq_worker.tasks.embed_chunks import EmbedChunks
from encoderq_worker.tasks.embed_sparse import EmbedSparse
from encoderq_worker.tasks.encode import Encode, EncodeAudio
from encoderq_worker.tasks.fields import quoted
from encoderq_worker.tasks.generate import Generate
from encoderq_worker.tasks.late_interaction import EmbedTokens, RerankByMaxSim
from encoderq_worker.tasks.rerank import Rerank
from encoderq_worker.tasks.tag import Tag
from encoderq_worker.tasks.tokenize import Tokenize
from encoderq_worker.tasks.transcribe import Transcribe

Tasks = Mapping[str, type[TaskParams]]

#: For each task of `encoderq.tasks.TASKS`, the class that reads its fields.
TASK_PARAMS: Tasks = {
    "embed": Embed,
    "embed_chunks": EmbedChunks,
    "encode": Encode,
    "rerank": Rerank,
    "classify": Classify,
    "tag": Tag,
    "embed_sparse": EmbedSparse,
    "embed_tokens": EmbedTokens,
    "generate": Generate,
    "transcribe": Transcribe,
    "tokenize": Tokenize,
}


def tasks_of(spec: ModelSpec) -> Tasks:
    """The tasks that a model can do."""
    return _named(spec.tasks, spec.takes_audio, bool(spec.late_interaction))


def refusal(spec: ModelSpec, task: str) -> str:
    """Why a model cannot do a task, and what it can do."""
    why = f", which needs {TASKS[task].needs}" if task in TASKS else ""
    if task == "rerank" and "classify" in spec.tasks:
        why += f", and this one has {len(spec.labels)}"
    possible = ", ".join(tasks_of(spec))
    return f"{spec.name} cannot do the task {quoted(task)}{why}; it can do {possible}"


@cache
def _named(names: tuple[str, ...], takes_audio: bool, is_late_interaction: bool) -> Tasks:
    tasks: Tasks = {**TASK_PARAMS, "encode": EncodeAudio} if takes_audio else TASK_PARAMS
    tasks = {**tasks, "rerank": RerankByMaxSim} if is_late_interaction else tasks
    derived = [name for name, kind in tasks.items() if kind.based_on in names]
    return {name: tasks[name] for name in (*names, *derived)}
