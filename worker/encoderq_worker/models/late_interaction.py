"""The settings of late-interaction models such as ColBERT, which give a vector for each token."""

import string
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from encoderq_worker.core.errors import ModelError, one_of
from encoderq_worker.models.files import read_json

Role = Literal["query", "document"]
#: The settings that PyLate adds to config_sentence_transformers.json.
PYLATE_SETTINGS = {
    *("query_prefix", "document_prefix", "query_length", "document_length", "skiplist_words"),
    *(
        "query_expansion",
        "do_query_expansion",
        "attend_to_expansion_tokens",
        "attend_to_mask_tokens",
    ),
}
_QUERY_TOKENS = 32


class QueryExpansion(NamedTuple):
    """How a short query is filled up with tokens that then get vectors of their own."""

    length: int
    #: Whether the query's tokens attend to them.
    attend: bool = False
    #: By default the tokenizer's mask token, or else its end token.
    token: str | None = None


@dataclass(frozen=True, kw_only=True)
class LateInteraction:
    """How a model's queries and documents become their tokens' vectors.

    Attributes:
        query_length: Queries are cut to this many tokens. None is the model's `max_tokens`.
        document_length: The same for documents.
        expansion: How queries are filled up, if they are.
        markers: Prompts that are one token each, even where the tokenizer would split them.
        skipped_words: Tokens that get no vector, such as punctuation.
        skips_in: Where they get none.
        kept_ids: If any, a document's other tokens get no vector.
        is_mean: Whether a score is divided by the query's number of vectors.
    """

    query_length: int | None = None
    document_length: int | None = None
    expansion: QueryExpansion | None = None
    markers: tuple[str, ...] = ()
    skipped_words: tuple[str, ...] = ()
    skips_in: tuple[str, ...] = ("document",)
    kept_ids: tuple[int, ...] = ()
    is_mean: bool = False

    def __post_init__(self) -> None:
        filled = self.expansion and self.expansion.length
        for length in (self.query_length, self.document_length, filled):
            if length is not None and (type(length) is not int or length < 3):
                raise ModelError(f"a query's or document's length is {length!r}, not 3 or more")


def from_modules(
    transformer: Mapping[str, Any], mask: Mapping[str, Any] | None, extras: Mapping[str, Any]
) -> dict[str, Any]:
    """The fields of `ModelSpec` for a folder of sentence-transformers or of PyLate.

    The arguments are the settings of its Transformer, of its MultiVectorMask, and of the whole.
    """
    settings = {**_pylate_lengths(extras), **transformer}
    prefixes = {
        x: extras[f"{x}_prefix"] or "" for x in ("query", "document") if f"{x}_prefix" in extras
    }
    if mask is None:
        words = extras.get("skiplist_words")
        mask = {
            "skiplist_words": string.punctuation if words is None and is_pylate(extras) else words
        }
    skips_in = mask.get("skiplist_tasks")
    skips_in = ["document"] if skips_in is None else skips_in
    similarity = extras.get("similarity_fn_name") or "maxsim"
    late = LateInteraction(
        **_query(settings),
        document_length=settings.get("document_length"),
        markers=tuple(filter(None, prefixes.values())),
        skipped_words=tuple(mask.get("skiplist_words") or ()),
        skips_in=(skips_in,) if isinstance(skips_in, str) else tuple(skips_in),
        kept_ids=tuple(mask.get("keep_only_token_ids") or ()),
        is_mean=similarity == "meanmaxsim",
    )
    prompts = {name: text or "" for name, text in (extras.get("prompts") or {}).items()}
    prompts |= {x: mark + prompts.get(x, "").removeprefix(mark) for x, mark in prefixes.items()}
    return {"late_interaction": late, "prompts": prompts}


def from_stanford(folder: Path) -> dict[str, Any]:
    """The fields of `ModelSpec` for a checkpoint of the original ColBERT library."""
    saved = read_json(folder / "artifact.metadata", {})
    length = saved.get("query_maxlen") or _QUERY_TOKENS
    prompts = {
        "query": f"{saved.get('query_token_id') or '[unused0]'} ",
        "document": f"{saved.get('doc_token_id') or '[unused1]'} ",
    }
    late = LateInteraction(
        query_length=length,
        document_length=saved.get("doc_maxlen"),
        expansion=QueryExpansion(length, bool(saved.get("attend_to_mask_tokens"))),
        markers=tuple(prompts.values()),
        skipped_words=tuple(string.punctuation) if saved.get("mask_punctuation", True) else (),
    )
    return {"late_interaction": late, "prompts": prompts, "normalize": True}


def is_pylate(extras: Mapping[str, Any]) -> bool:
    """Whether PyLate saved a folder. It leaves the mask and the normalising out of modules.json."""
    return bool(extras.get("model_type") == "ColBERT" or "query_prefix" in extras)


def _pylate_lengths(extras: Mapping[str, Any]) -> dict[str, Any]:
    settings = {x: extras.get(x) for x in ("query_length", "document_length", "query_expansion")}
    is_implied = PYLATE_SETTINGS & extras.keys() and "query_expansion" not in extras
    if is_implied and extras.get("do_query_expansion") is not False:
        attend = extras.get("attend_to_expansion_tokens", extras.get("attend_to_mask_tokens"))
        length = settings["query_length"] or _QUERY_TOKENS
        settings["query_expansion"] = {"strategy": "fixed", "attend": attend, "length": length}
    return settings


def _query(settings: Mapping[str, Any]) -> dict[str, Any]:
    if not (given := settings.get("query_expansion")):
        return {"query_length": settings.get("query_length")}
    is_fixed = one_of(("fixed", "min"), given["strategy"], "the expansion's strategy") == "fixed"
    return {
        "query_length": given["length"] if is_fixed else settings.get("query_length"),
        "expansion": QueryExpansion(given["length"], bool(given.get("attend")), given.get("token")),
    }
