"""Reads a request's fields, leniently where encoders differ and strictly everywhere else."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from encoderq_kernels.decoder_reference import MAX_FED
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.core.errors import RequestFailure, invalid
from encoderq_worker.core.types import Lookahead, TokenIds
from encoderq_worker.models.spec import ModelSpec

Choice = TypeVar("Choice", bound=str)

MAX_LABEL_CHARS = 128
_KINDS = {
    type(None): "nil",
    bool: "a boolean",
    int: "a number",
    float: "a number",
    str: "text",
    bytes: "bytes",
    list: "a list",
    dict: "a map",
}


def kind_of(value: object) -> str:
    return _KINDS.get(type(value), "an extension type")


def quoted(name: object) -> str:
    """A producer's word, short and safe enough for an error message."""
    return ascii(name[:64]) if isinstance(name, str | bytes) else kind_of(name)


def as_text(value: object, name: str, index: int | None = None) -> str:
    where = name if index is None else f"{name}[{index}]"
    try:
        if isinstance(value, str):
            value.encode()  # the protocols turn bytes that are not UTF-8 into lone surrogates
            return value
        if isinstance(value, bytes):
            return value.decode()
    except UnicodeError:
        raise invalid(f"{where} is not valid UTF-8", index) from None
    raise invalid(f"{where} must be text, not {kind_of(value)}", index)


def as_identifier(value: object, name: str) -> str:
    label = value if type(value) is str and value.isascii() else as_text(value, name)
    if not 0 < len(label) <= MAX_LABEL_CHARS:
        raise invalid(f"{name} must have 1 to {MAX_LABEL_CHARS} characters")
    return label


def as_integer(value: object) -> int | None:
    if type(value) is float and value.is_integer():
        return int(value)
    return value if type(value) is int else None


def _known_prompts(prompts: Mapping[str, str]) -> str:
    real = [name for name, text in prompts.items() if text]
    empty = [name for name, text in prompts.items() if not text]
    known = f"this model's prompts are {real}" if real else "this model has no prompts"
    if empty:
        known += f" (the names {empty} are accepted, and add nothing to a text)"
    return f"{known}; pass the text itself as prompt, or start the worker with --prompts"


class Fields:
    """Reads a request's fields. Each method takes its field out, so those left are unknown."""

    __slots__ = ("_values", "config", "spec")

    def __init__(self, values: dict[Any, Any], spec: ModelSpec, config: WorkerConfig) -> None:
        self._values = values
        self.spec = spec
        self.config = config

    def has(self, name: str) -> bool:
        return self._values.get(name) is not None

    def take(self, name: str) -> object:
        """Take a field without checking it."""
        return self._values.pop(name, None)

    def text(self, name: str) -> str | None:
        value = self._values.pop(name, None)
        return None if value is None else self._within_limit(as_text(value, name), name, None)

    def identifier(self, name: str) -> str | None:
        value = self._values.pop(name, None)
        return None if value in (None, "", b"") else as_identifier(value, name)

    def flag(self, name: str) -> bool | None:
        value = self._values.pop(name, None)
        if value is None or isinstance(value, bool):
            return value
        raise invalid(f"{name} must be true or false, not {kind_of(value)}")

    def choice(self, name: str, choices: tuple[Choice, ...]) -> Choice:
        """Take a field that must be one of `choices`. The first is the default."""
        if name not in self._values or (value := self.text(name)) is None:
            return choices[0]
        if value not in choices:
            raise invalid(f"{name} is {quoted(value)}, but must be one of {', '.join(choices)}")
        return choices[choices.index(value)]

    def integer(self, name: str, most: int, least: int = 1) -> int | None:
        if (value := self._values.pop(name, None)) is None:
            return None
        if (number := as_integer(value)) is None or not least <= number <= most:
            raise invalid(f"{name} must be a whole number from {least} to {most}")
        return number

    def positive(self, name: str) -> float | None:
        if (value := self._values.pop(name, None)) is None:
            return None
        if type(value) not in (int, float) or not 0 < value < 1e30:
            raise invalid(f"{name} must be a positive number")
        return float(value)

    def top_k(self) -> int | None:
        return self.integer("top_k", 1 << 31)

    def scores(self) -> str:
        return self.choice("scores", ("model", "raw", "unit"))

    def may_truncate(self) -> bool:
        return self.choice("overflow", ("truncate", "error")) == "truncate"

    def overflow(self) -> str:
        """For a task that can also run a long text in several parts."""
        return self.choice("overflow", ("truncate", "error", "chunk"))

    def prompt(self) -> str:
        """From `prompt`, `prompt_name` or the model's default."""
        prompt = name = None
        if "prompt" in self._values or "prompt_name" in self._values:
            prompt, name = self.text("prompt"), self.text("prompt_name")
        if prompt is not None:
            if name is not None:
                raise invalid("give prompt or prompt_name, not both")
            return prompt
        prompts = self.spec.prompts
        if (name := name or self.spec.default_prompt_name) is None:
            return ""
        if name not in prompts:
            raise invalid(f"prompt_name is {quoted(name)}, but {_known_prompts(prompts)}")
        return prompts[name]

    def texts(self, name: str, prefix: str = "") -> list[str]:
        value = self._values.pop(name, None)
        texts = self._items([value] if isinstance(value, str | bytes) else value, name)
        most = self.config.max_text_chars
        for index, text in enumerate(texts):
            if type(text) is not str or not text.isascii() or len(text) > most:
                texts[index] = self._within_limit(as_text(text, name, index), name, index)
        if not prefix:
            return texts
        self.check_repeated(prefix, len(texts))
        return [prefix + text for text in texts]

    def check_repeated(self, text: str, times: int, what: str = "the prompt") -> None:
        """Refuse a text that would be too much to tokenise once for each item."""
        if len(text) * times > self.config.max_request_bytes:
            message = f"{what}, once for each text, would pass --max-request-bytes"
            raise RequestFailure("too_large", message)

    def texts_or_pairs(self, name: str) -> tuple[list[str], list[str | None]]:
        """Each item's first text, and its second if it has one."""
        value = self._values.pop(name, None)
        items = self._items([value] if isinstance(value, str | bytes) else value, name)
        firsts: list[str] = []
        seconds: list[str | None] = []
        for index, item in enumerate(items):
            if isinstance(item, list) and len(item) != 2:
                raise invalid(f"{name}[{index}] must be a text or a list of two texts", index)
            first, *rest = (
                self._within_limit(as_text(text, name, index), name, index)
                for text in (item if isinstance(item, list) else [item])
            )
            firsts.append(first)
            seconds.append(rest[0] if rest else None)
        return firsts, seconds

    def token_ids(self, name: str) -> list[TokenIds]:
        vocabulary = self.spec.config["vocab_size"]
        rows: list[TokenIds] = []
        for index, row in enumerate(self._items(self._values.pop(name, None), name)):
            if not isinstance(row, list) or not row:
                raise invalid(f"{name}[{index}] must be a list of one or more token ids", index)
            ids: list[Any] = row if set(map(type, row)) == {int} else list(map(as_integer, row))
            if None in ids or min(ids) < 0 or max(ids) >= vocabulary:
                message = f"{name}[{index}] must hold whole numbers from 0 to {vocabulary - 1}"
                raise invalid(message, index)
            rows.append(np.array(ids, np.int32))
        return rows

    def refuse_the_rest(self, task: str) -> None:
        for name, value in self._values.items():
            if value is not None:
                raise invalid(f"{task} has no field {quoted(name)}")

    def _items(self, value: object, name: str) -> list[Any]:
        if value is None:
            others = ", ".join(map(quoted, list(self._values)[:8]))
            raise invalid(f"{name} is required" + (f", but there is {others}" if others else ""))
        if not isinstance(value, list):
            raise invalid(f"{name} must be a list, not {kind_of(value)}")
        if len(value) > (most := self.config.max_texts):
            message = f"{name} has {len(value)} items, and the limit is {most} (--max-texts)"
            raise RequestFailure("too_large", message)
        return value

    def _within_limit(self, text: str, name: str, index: int | None) -> str:
        if len(text) > (most := self.config.max_text_chars):
            where = name if index is None else f"{name}[{index}]"
            message = f"{where} is longer than {most} characters (--max-text-chars)"
            raise RequestFailure("too_large", message, index)
        return text


def read_lookahead(fields: Fields) -> Lookahead | bool | None:
    if (value := fields.take("lookahead")) is None or isinstance(value, bool):
        return value
    numbers = list(map(as_integer, value[:4])) if isinstance(value, list) else []
    if len(numbers) != 3 or None in numbers:
        raise invalid("lookahead must be true, false or three whole numbers [W, N, G]")
    shape = Lookahead._make(numbers)
    # As in TensorRT-LLM, these are plain decoding.
    if shape == (1, 1, 0):
        return False
    if shape.window < 1 or shape.ngram < 2 or shape.guesses < 1 or shape.most_fed > MAX_FED:
        raise invalid(
            "lookahead [W, N, G] needs W and G of 1 or more, N of 2 or more, and (W + G)(N - 1) "
            f"of at most {MAX_FED}"
        )
    return shape
