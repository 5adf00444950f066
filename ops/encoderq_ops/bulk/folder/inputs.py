"""Finds the files that the command's arguments name, and gives each the name of its output."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from encoderq import EncoderqError
from encoderq_ops.bulk.folder.stores import Location

_PATTERN = re.compile(r"[*?[]")
# As Spark, Hive and pyarrow have it: these are a data set's bookkeeping, and no part of it.
_HIDDEN = re.compile(r"(^|/)[._]")
# Each file system has its own name for when a file was changed.
_CHANGED_AT = ("mtime", "LastModified", "updated", "last_modified", "ETag")


@dataclass(frozen=True)
class Input:
    location: Location
    #: Of its output, relative to the output folder.
    name: str
    size: int
    changed_at: str

    def has_changed(self) -> bool:
        info = self.location.system.info(self.location.path)
        # A store may give a time less exactly for one object than in a list.
        return bool(info["size"] != self.size)


def find_inputs(
    arguments: Sequence[str], suffixes: Collection[str] | None, out: Location, suffix: str
) -> tuple[list[Input], Counter[str]]:
    """Give the inputs, and how many files of each other suffix were left out of folders.

    Args:
        arguments: Files, folders and patterns.
        suffixes: Those of the files to take from a folder. None takes all.
        out: The output folder, which a folder or a pattern does not reach into from above.
        suffix: Of the outputs.
    """
    inputs: dict[tuple[str, str], Input] = {}
    left_out: Counter[str] = Counter()
    for given in map(Location.parse, arguments):
        try:
            found = list(_files(given, out))
        except OSError as error:
            raise EncoderqError(f"cannot list {given}: {error}") from None
        for location, relative, info, is_named in found:
            stem = PurePosixPath(re.sub(r"(?i)(?<=[^/])\.gz$", "", relative))
            if is_named or suffixes is None or stem.suffix.lower() in suffixes:
                name = str(stem.with_suffix(suffix))
                changed_at = next((str(info[key]) for key in _CHANGED_AT if info.get(key)), "")
                inputs[str(location), name] = Input(location, name, info["size"] or 0, changed_at)
            else:
                left_out[stem.suffix.lower() or "no suffix"] += 1
    return list(inputs.values()), left_out


def refuse_collisions(inputs: Sequence[Input], out: Location) -> None:
    """Names that differ only in case collide too, since many file systems take them for one."""
    sources = {str(each.location) for each in inputs}
    taken: dict[str, Input] = {}
    for each in inputs:
        if (other := taken.setdefault(each.name.casefold(), each)) is not each:
            raise EncoderqError(
                f"{other.location} and {each.location} would both be written to {out / each.name}; "
                "rename one, name a folder above both, or give each an --out of its own"
            )
        if str(out / each.name) in sources:
            raise EncoderqError(f"{out / each.name} is an input; choose another --out")


def _files(given: Location, out: Location) -> Iterator[tuple[Location, str, dict[str, Any], bool]]:
    """Each file, its path from the argument's folder, its details, and whether it was named."""
    system = given.system
    if given.exists():
        root, found = given, {given.path: system.info(given.path)}
        if found[given.path]["type"] != "directory":
            yield given, PurePosixPath(given.path).name, found[given.path], True
            return
    elif magic := _PATTERN.search(given.path):
        root = replace(given, path=given.path[: magic.start()].rpartition("/")[0])
        if not (found := system.glob(given.path, detail=True)):
            raise EncoderqError(f"nothing matches {given}")
    else:
        raise EncoderqError(f"there is no file or folder {given}")

    start, is_above_out = len(root.path.rstrip("/")) + 1, str(out).startswith(str(root / ""))
    for path, info in sorted(found.items()):
        match = replace(given, path=path)
        is_file = info["type"] != "directory"
        # With `**`, the pattern itself has matched whatever is wanted of a folder.
        below = {} if is_file or (match != given and "**" in given.path) else match.files()
        files = [(match, info)] if is_file else [(match / x, below[x]) for x in sorted(below)]
        for location, details in files:
            is_output = is_above_out and str(location).startswith(str(out / ""))
            if not is_output and not _HIDDEN.search(location.path[start:]):
                yield location, location.path[start:], details, is_file
