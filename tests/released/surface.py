"""Lists the public Python names and the command line of whichever version is on the path."""

import dataclasses
import inspect
import json
import sys
from importlib import import_module

import click

from encoderq_ops.cli import main

MODULES = {
    "encoderq": None,
    "encoderq.testing": None,
    "encoderq.celery": ["make_app", "revoke"],
    "encoderq.langchain": ["EncoderqEmbeddings"],
    "encoderq_worker": None,
}


def python_names():
    """Each name's parameters as [name, kind, default], or None if it is not called."""
    names = {}
    for module_name, listed in MODULES.items():
        module = import_module(module_name)
        for name in listed or module.__all__:
            thing, path = getattr(module, name), f"{module_name}.{name}"
            names[path] = _parameters(thing)
            if not inspect.isclass(thing):
                continue
            ours = [each for each in thing.__mro__ if each.__module__.startswith("encoderq")]
            members = [member for each in ours for member in vars(each)]
            if dataclasses.is_dataclass(thing):
                members += [each.name for each in dataclasses.fields(thing)]
            for member in members:
                if not member.startswith("_"):
                    names[f"{path}.{member}"] = _parameters(getattr(thing, member, None))
            names |= {f"{path} is a {base.__name__}": None for base in _public_bases(thing)}
    return names


def flags(command=main, path="encoderq"):
    """Each flag's environment variable."""
    found = {path: None}
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            for flag in parameter.opts + parameter.secondary_opts:
                found[f"{path} {flag}"] = parameter.envvar
    for name, below in getattr(command, "commands", {}).items():
        found |= flags(below, f"{path} {name}")
    return found


def _public_bases(kind):
    return kind.__mro__[1:-2] if issubclass(kind, Exception) else ()


def _parameters(thing):
    is_ours = getattr(thing, "__module__", "").startswith("encoderq")
    if not is_ours or not (inspect.isroutine(thing) or inspect.isclass(thing)):
        return None
    try:
        parameters = inspect.signature(thing).parameters.values()
    except ValueError:  # an exception with no constructor of its own
        return None
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in parameters
    ]


if __name__ == "__main__":
    json.dump({"python": python_names(), "flags": flags()}, sys.stdout)
