"""Chat templates, through which causal models take their texts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Self

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from encoderq_worker.core.errors import ModelError
from encoderq_worker.models.files import read_json

# By these, sentence-transformers tells a template that wants a message's content in parts.
_SIGNS_OF_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")
_PAIR_ROLES = ("query", "document")


@dataclass(frozen=True)
class ChatTemplate:
    """A Jinja template over `messages`. It runs in Jinja's sandbox, and texts are only its data.

    Attributes:
        source: The template. A text is a message of the role `user`, a pair is a `query` and a
            `document`, and a prompt goes before them as `system`.
        has_parts: Whether a message's content is `[{"type": "text", "text": ...}]`, not the text.
        variables: What else the template may read, such as `add_generation_prompt`.
    """

    source: str
    has_parts: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def find(cls, folder: Path, form: str | None = None, **variables: Any) -> Self | None:
        """The template among a tokenizer's files, if any. `form` is `flat` or `structured`."""
        config = read_json(folder / "tokenizer_config.json", {})
        path = folder / "chat_template.jinja"
        source = path.read_text("utf-8-sig") if path.exists() else config.get("chat_template")
        if isinstance(source, list):
            source = {each["name"]: each["template"] for each in source}["default"]
        if not source:
            return None
        if "added_tokens_decoder" not in config:
            config |= read_json(folder / "special_tokens_map.json", {})
        tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        guessed = any(sign in source for sign in _SIGNS_OF_PARTS)
        return cls(source, form == "structured" if form else guessed, {**tokens, **variables})

    def render(self, texts: Sequence[str], prompt: str = "") -> str:
        """The model's input for a text or a pair. It raises `jinja2.TemplateError`."""
        messages = list(zip(_PAIR_ROLES if len(texts) == 2 else ["user"], texts, strict=True))
        return self._compiled.render(
            {"add_generation_prompt": False, "tools": None, "documents": None, **self.variables},
            messages=[
                {
                    "role": role,
                    "content": [{"type": "text", "text": text}] if self.has_parts else text,
                }
                for role, text in ([("system", prompt)] if prompt else []) + messages
            ],
        )

    def fault(self, texts: int) -> str | None:
        """Why the template cannot take a text, or with `texts` of 2 a pair, if it cannot."""
        samples = ["<first sample>", "<second sample>"][:texts]
        try:
            rendered = self.render(samples)
        except Exception as error:  # noqa: BLE001 (a template can raise whatever Python does)
            return f"it fails with {type(error).__name__}: {error}"
        roles = " or ".join(_PAIR_ROLES) if texts == 2 else "user"
        return None if all(x in rendered for x in samples) else f"it drops the {roles} message"

    def names_pair_roles(self) -> bool:
        """Whether it was written for reranking, unlike one that prints any role that it gets."""
        quoted = (f"{quote}{role}{quote}" for role in _PAIR_ROLES for quote in "'\"")
        return any(each in self.source for each in quoted) and not self.fault(2)

    def check(self, texts: int) -> None:
        if fault := self.fault(texts):
            raise ModelError(f"the model's chat template cannot be used: {fault}")

    @cached_property
    def _compiled(self) -> jinja2.Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        return environment.from_string(self.source, globals={"raise_exception": _raise})


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
