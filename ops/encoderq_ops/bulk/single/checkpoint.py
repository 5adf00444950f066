"""What a run needs in order to go on. Later versions must read every version that was released."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from encoderq import EncoderqError
from encoderq_ops.bulk.settings import first_difference

VERSION = 1


class CannotResume(EncoderqError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"cannot resume: {cause}. To discard what was done, add --restart")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    #: The label of the requests, so that the next run can cancel what a killed one left behind.
    job: str
    #: All that decides the vectors, apart from the input: the model, its revision and the flags.
    settings: dict[str, Any]
    input_bytes: int | None
    rows: int = 0
    #: CRC-32 of those rows' texts, and of their ids. Unlike a file's date, it holds for a pipe too.
    digest: tuple[int, int] = (0, 0)
    failed: int = 0
    truncated: int = 0
    #: The length that each of the spool's files had after those rows.
    sizes: dict[str, int] = field(default_factory=dict)

    def check_same_work(self, new: "Checkpoint") -> None:
        if difference := first_difference(self.settings, new.settings):
            raise CannotResume(difference)
        if self.input_bytes and new.input_bytes and self.input_bytes != new.input_bytes:
            raise CannotResume(
                f"the input had {self.input_bytes:,} bytes, and has {new.input_bytes:,}"
            )

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".new")
        with draft.open("w", encoding="ascii") as file:
            json.dump({"version": VERSION, **asdict(self)}, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        try:
            saved = json.loads(path.read_bytes())
            if (version := saved.pop("version")) != VERSION:
                raise CannotResume(
                    f"{path} is of version {version!r}, which needs a newer encoderq"
                )
            return cls(**saved | {"digest": tuple(saved["digest"])})
        except (ValueError, LookupError, TypeError, AttributeError):
            raise CannotResume(f"{path} is damaged") from None
