"""The APIs that the gateway speaks, one module each, and the types that they share."""

from base64 import b64encode
from typing import Annotated, Any

from msgspec import Meta

_NUMBERS = {"type": "array", "items": {"type": "number"}}
#: These are NumPy's arrays, which orjson writes faster than lists, and with no spurious digits.
Matrix = Annotated[Any, Meta(extra_json_schema={"type": "array", "items": _NUMBERS})]
VectorOrBase64 = Annotated[Any, Meta(extra_json_schema={"anyOf": [_NUMBERS, {"type": "string"}]})]
Count = Annotated[int, Meta(ge=1, le=1 << 31)]

# The names that models give their prompts, for each `input_type` of Cohere's and others'.
_QUERY = ("search_query", "query")
_DOCUMENT = ("search_document", "document", "passage", "corpus")
_PROMPT_NAMES = {**dict.fromkeys(_QUERY, _QUERY), **dict.fromkeys(_DOCUMENT, _DOCUMENT)}


def prompt_for(input_type: str | None, about: dict[str, Any]) -> dict[str, Any]:
    """The fields that choose the model's prompt for a kind of input, if it has one."""
    if input_type is None:
        return {}
    known = {name.lower(): name for name in about["prompts"]}
    for name in _PROMPT_NAMES.get(input_type, (input_type,)):
        if name in known:
            return {"prompt_name": known[name]}
    # The model's default prompt may be the one for the other side of a search.
    return {"prompt": ""} if input_type in _PROMPT_NAMES else {}


def base64_rows(tensor: dict[str, Any]) -> list[str]:
    data, size = memoryview(tensor["data"]), 4 * tensor["shape"][1]
    return [b64encode(data[at : at + size]).decode() for at in range(0, len(data), size)]
