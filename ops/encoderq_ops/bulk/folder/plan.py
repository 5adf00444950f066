"""What every process of a run is told, and what it reports."""

from dataclasses import dataclass, field
from typing import Any

from encoderq.items import Items, items_of
from encoderq_ops.bulk.folder.stores import Location
from encoderq_ops.reading.rows import InputLayout


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A run's settings."""

    task: str
    #: The task's own fields.
    options: dict[str, Any]
    redis: str
    tenant: str
    out: Location
    format: str
    #: It keeps the columns in `keep`, and `query_column`.
    layout: InputLayout
    keep: tuple[str, ...]
    query_column: str | None
    batch_size: int
    window: int | None
    job: str
    #: The result for one item, which shows the model, its revision and the vectors' shape.
    sample: Any = None

    @property
    def items(self) -> Items:
        return items_of(self.task, self.options)

    @property
    def reading(self) -> dict[str, Any]:
        """The flags that have been given about how bytes are read."""
        names, usual = ("input_format", "encoding", "delimiter", "header", "quotes"), InputLayout()
        given = {name: getattr(self.layout, name) for name in names}
        return {name: value for name, value in given.items() if value != getattr(usual, name)}

    @property
    def settings(self) -> dict[str, Any]:
        """All that decides the outputs, apart from the inputs and how their bytes are read."""
        return {
            "task": self.task,
            "model": self.sample.model,
            "revision": self.sample.revision,
            "format": self.format,
            "column": self.layout.text_column,
            "query_column": self.query_column,
            "keep": list(self.keep),
            "keep_blank_rows": self.layout.keep_blank_rows,
            **self.options,
        }


@dataclass
class Report:
    """How far an input has got."""

    name: str
    #: From 0 to 1.
    fraction: float = 0.0
    #: Rows, or seconds of audio.
    done: float = 0
    failed: int = 0
    truncated: int = 0
    has_ended: bool = False
    #: Why it has no output.
    error: str | None = None
    #: What was guessed or left out. They come at the end.
    notes: list[str] = field(default_factory=list)
