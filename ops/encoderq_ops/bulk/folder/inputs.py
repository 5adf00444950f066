"""Finds the files that the command's arguments name, and gives each the name of its output."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

from encoderq import EncoderqError
from encoderq_ops.bulk.folder.stores import Location

_PATTERN = re.compile(r"[*?[]")
# As Spark, Hive and pyarrow have it: these are a data set's bookkeeping, and no part of it.
_HIDDEN = (".", "_")
_OURS = ("_encoderq", "_failed")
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
        # A store may give a time less exactly for one object than in a list.
        return bool(self.location.info()["size"] != self.size)


class InputFinder:
    """Collects the inputs that arguments name.

    Attributes:
        left_out: How many files and folders were passed over, by the reason.
        errors: A message for each folder that could not be listed.
    """

    def __init__(self, suffixes: Collection[str] | None, out: Location, suffix: str) -> None:
        """Make a finder that has found nothing yet.

        Args:
            suffixes: Those of the files to take from a folder. None takes all.
            out: The output folder, which is not searched unless it is named.
            suffix: Of the outputs.
        """
        self._suffixes, self._out, self._suffix = suffixes, out.real, suffix
        self._inputs: dict[tuple[str, str], Input] = {}
        self.left_out: Counter[str] = Counter()
        self.errors: list[str] = []

    def find(self, arguments: Sequence[str], outputs: Collection[str]) -> list[Input]:
        """`outputs` are the `real` places of earlier outputs, which are inputs only if named."""
        named = []
        for given in map(Location.parse, arguments):
            try:
                named += self._search(given)
            except OSError as error:
                raise EncoderqError(f"cannot list {given}: {error}") from None
        found = self._inputs.values()
        return [x for x in found if x.location.real not in outputs or x.location in named]

    def _search(self, given: Location) -> list[Location]:
        """Gives it back if it is a file."""
        if given.exists():
            if (info := given.info())["type"] != "directory":
                self._add(given, PurePosixPath(given.path).name, info)
                return [given]
            self._walk(given, "", None, ())
        elif magic := _PATTERN.search(given.path):
            root = replace(given, path=given.path[: magic.start()].rpartition("/")[0] or "/")
            pattern = given.path[len(root.path) :].strip("/").split("/")
            if not (root.exists() and self._walk(root, "", pattern, ())):
                raise EncoderqError(f"nothing matches {given}")
        else:
            raise EncoderqError(f"there is no file or folder {given}")
        return []

    def _walk(
        self, folder: Location, prefix: str, pattern: list[str] | None, above: tuple[str, ...]
    ) -> bool:
        """Take what matches a pattern's parts, or with none all. Gives whether anything matched."""
        if (real := folder.real) in above or (above and real == self._out):
            return False
        try:
            children = list(folder.children())
        except OSError as error:
            self.errors.append(f"cannot list {folder}: {error}")
            return True
        has_matched = False
        for name, info in children:
            is_folder, place = info["type"] == "directory", (folder / name, prefix + name)
            for rest in self._what_follows(pattern, name, is_folder):
                if is_folder:
                    found = self._walk(place[0], f"{place[1]}/", rest or None, (*above, real))
                    has_matched |= found or not rest
                elif pattern is None and not self._is_wanted(name):
                    self.left_out[_stem(name).suffix.lower() or "with no suffix"] += 1
                elif not rest:
                    self._add(*place, info)
                    has_matched = True
        return has_matched

    def _what_follows(
        self, pattern: list[str] | None, name: str, is_folder: bool
    ) -> Iterator[list[str]]:
        """For each way in which a name matches a pattern's start, the rest of the pattern."""
        first, *rest = pattern or ["*"]
        if first == "**" and rest:
            yield from self._what_follows(rest, name, is_folder)
        if name.startswith(_HIDDEN) and not first.startswith(name[0]):
            is_data = not name.startswith(_OURS) and (is_folder or self._is_wanted(name))
            self.left_out["starting with . or _"] += is_data and pattern is None
        elif first == "**" and is_folder:
            yield [first, *rest]
        elif not (first == "**" and rest) and fnmatchcase(name, first):
            yield rest

    def _is_wanted(self, name: str) -> bool:
        return self._suffixes is None or _stem(name).suffix.lower() in self._suffixes

    def _add(self, location: Location, relative: str, info: dict[str, Any]) -> None:
        name = str(_stem(relative).with_suffix(self._suffix))
        changed_at = next((str(info[key]) for key in _CHANGED_AT if info.get(key)), "")
        self._inputs[str(location), name] = Input(location, name, info["size"] or 0, changed_at)


def _stem(relative: str) -> PurePosixPath:
    return PurePosixPath(re.sub(r"(?i)(?<=[^/])\.gz$", "", relative))


def refuse_collisions(inputs: Sequence[Input], out: Location) -> None:
    """Names that differ only in case collide too, since many file systems take them for one."""
    sources = {each.location.real for each in inputs}
    taken: dict[str, Input] = {}
    for each in inputs:
        if (other := taken.setdefault(each.name.casefold(), each)) is not each:
            raise EncoderqError(
                f"{other.location} and {each.location} would both be written to {out / each.name}; "
                "rename one, name a folder above both, or give each an --out of its own"
            )
        if (out / each.name).real in sources:
            raise EncoderqError(f"{out / each.name} is an input; choose another --out")
