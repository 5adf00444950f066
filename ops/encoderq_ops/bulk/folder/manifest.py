"""`_encoderq.json`: what made a folder's outputs, and from which inputs.

It is written before any work, and an output appears only when it is whole. So an output is finished
if it exists, and the manifest names its input as that is now.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from encoderq import EncoderqError
from encoderq_ops.bulk.folder.inputs import Input
from encoderq_ops.bulk.folder.stores import Draft, Location
from encoderq_ops.bulk.settings import first_difference

VERSION = 1
MANIFEST, DRAFTS = "_encoderq.json", "_encoderq.partial"


def failures_of(name: str) -> str:
    """The list of an output's failed rows. Readers of data sets pass over its folder."""
    return f"_failed/{name}.jsonl"


@dataclass(frozen=True, kw_only=True)
class Manifest:
    #: The label of the requests, so that the next run can cancel what a killed one left behind.
    job: str = ""
    #: All that decides the results, apart from the inputs.
    settings: dict[str, Any] = field(default_factory=dict)
    #: By the name of its output: an input's place, size and time of change, and how it was read.
    inputs: dict[str, list[Any]] = field(default_factory=dict)

    @classmethod
    def load(cls, out: Location) -> "Manifest":
        """An empty one, if the folder has none."""
        if not (path := out / MANIFEST).exists():
            return cls()
        try:
            with path.reading() as file:
                saved = json.load(file)
            if (version := saved.pop("version")) != VERSION:
                raise EncoderqError(f"{path} is of version {version!r}: it needs a newer encoderq")
            return cls(**saved)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise EncoderqError(f"{path} is damaged; choose another --out") from None

    def save(self, out: Location) -> None:
        draft = Draft(out / MANIFEST, out / DRAFTS)
        draft.file.write(json.dumps({"version": VERSION, **asdict(self)}).encode())
        draft.publish()


@dataclass(frozen=True)
class Resumption:
    """What is left of a run."""

    to_do: list[Input]
    #: How many of those had an output, from before they were changed.
    changed: int
    #: How many rows failed in the inputs that are finished.
    failed_rows: int
    #: How many of the folder's outputs are from other inputs.
    others: int


def resume(
    out: Location,
    old: Manifest,
    new: Manifest,
    inputs: Sequence[Input],
    *,
    reading: dict[str, Any],
    overwrite: bool,
) -> Resumption:
    """Remove the outputs that are out of date, and save `new` with all the folder's inputs.

    `reading` has the flags that say how bytes are read. An input is done again if those change.

    Raises:
        EncoderqError: Before anything is changed, if the folder holds other results.
    """
    present = out.files()
    known = {name: source for name, source in old.inputs.items() if name in present}
    if known and (difference := first_difference(old.settings, new.settings)):
        raise EncoderqError(
            f"{out} holds other results: {difference}. Choose another --out, or to delete those, "
            "add --restart"
        )
    to_do, changed, failed_rows = [], 0, 0
    for each in inputs:
        source = [str(each.location), each.size, each.changed_at, reading]
        before = known.get(each.name)
        # A folder of inputs may have been moved.
        if before and before[1:] == source[1:] and _is_moved_or_same(before[0], each):
            if failures_of(each.name) in present:
                with (out / failures_of(each.name)).reading() as file:
                    failed_rows += sum(1 for _ in file)
        elif each.name in present and not overwrite and not (before and before[0] == source[0]):
            origin = f"was made from {before[0]}" if before else "was not made by this command"
            raise EncoderqError(f"{out / each.name} {origin}; to replace it, add --overwrite")
        else:
            to_do.append(each)
            changed += bool(before)
        known[each.name] = source
    remove_outputs(out, [each.name for each in to_do], present)
    Manifest(job=new.job, settings=new.settings, inputs=known).save(out)
    return Resumption(to_do, changed, failed_rows, len(known) - len(inputs))


def remove_outputs(out: Location, names: Sequence[str], present: set[str]) -> None:
    for name in [*names, *map(failures_of, names)]:
        if name in present:
            (out / name).remove()


def _is_moved_or_same(before: str, now: Input) -> bool:
    """Shards of two folders can have one name, size and time. Then both are still there."""
    if before == str(now.location):
        return True
    return "://" not in before and not now.location.scheme and not Location.parse(before).exists()
