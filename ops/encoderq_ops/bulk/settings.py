"""Tells how the settings of a run differ from those of the run that it would resume."""

from typing import Any

_NOT_FLAGS = {"revision": "the model's revision", "task": "the task"}


def first_difference(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    """Null and absent are the same. The revision comes last, since another model has another."""
    for name in sorted(old | new, key="revision".__eq__):
        if (before := old.get(name)) != (now := new.get(name)):
            what = _NOT_FLAGS.get(name, "--" + name.replace("_", "-"))
            return f"{what} was {_shown(before)}, and is now {_shown(now)}"
    return None


def _shown(value: object) -> str:
    return "not given" if value is None else repr(value)
