"""Decodes msgpack from strangers, in bounded time and memory."""

import io
from contextlib import suppress
from typing import Any, NoReturn

import msgpack
import msgspec

from encoderq_worker.core.errors import RequestFailure, invalid

# One byte of msgpack can become 64 of Python, so the values in a request are counted too.
MAX_VALUES = 1_000_000
MAX_LIST_ITEMS = 65_536
MAX_MAP_ITEMS = 1024
_CONTAINER_COST = 8
UNCOUNTED_BYTES = 16_384
# Too small to pass any of the limits.
_SMALL_BYTES = 1000


class Budget:
    """A decoder's hook for lists and maps."""

    def __init__(self) -> None:
        self._left = MAX_VALUES

    def __call__(self, container: Any) -> Any:
        self._left -= len(container) + _CONTAINER_COST
        if self._left < 0:
            raise RequestFailure("too_large", f"the request holds more than {MAX_VALUES} values")
        return container


def unpack(payload: bytes, max_texts: int) -> Any:
    """Decode a request. Bad UTF-8 becomes lone surrogates, so that its item can be named."""
    if len(payload) <= _SMALL_BYTES:
        try:
            return _decode_strictly(payload)
        except (msgspec.DecodeError, ValueError, RecursionError):
            pass  # the slower reading below is lenient, or else names the cause
    budget = Budget() if len(payload) > UNCOUNTED_BYTES else None
    longest = max(MAX_LIST_ITEMS, max_texts)
    try:
        return msgpack.unpackb(
            payload,
            unicode_errors="surrogateescape",
            max_array_len=min(len(payload), longest),
            max_map_len=MAX_MAP_ITEMS,
            list_hook=budget,
            object_hook=budget,
            ext_hook=_refuse_extension,
        )
    except msgpack.StackError:
        raise RequestFailure("too_large", "the request is nested too deeply") from None
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        if f"exceeds max_array_len({longest})" in str(error):
            message = f"a list has too many items; the limit on texts is {max_texts} (--max-texts)"
            raise RequestFailure("too_large", message) from None
        raise invalid("the request is not one whole msgpack map with text keys") from None


def salvage(payload: bytes, *names: str) -> dict[str, Any]:
    """Read some short fields of a map, as far as they can be reached, and decode no others."""
    found = {}
    reader = msgpack.Unpacker(
        io.BytesIO(payload),
        max_buffer_size=len(payload) + 1,
        max_array_len=0,
        max_map_len=0,
        raw=True,
    )
    with suppress(ValueError, TypeError, OverflowError, msgpack.UnpackException):
        for _ in range(min(reader.read_map_header(), MAX_MAP_ITEMS)):
            key = reader.unpack()
            name = key.decode(errors="replace") if isinstance(key, bytes) else None
            if name not in names:
                reader.skip()
                continue
            found[name] = reader.unpack()
            if len(found) == len(names):
                break
    return found


def _refuse_extension(_code: int, _data: object) -> NoReturn:
    raise invalid("the request holds a msgpack extension type, which no field takes")


_decode_strictly = msgspec.msgpack.Decoder(dict[str, Any], ext_hook=_refuse_extension).decode
