"""Bearer keys, and the tenants that they belong to."""

import hashlib
import re
from itertools import takewhile
from pathlib import Path

from encoderq import keys
from encoderq_gateway.errors import HttpError

_SHORTEST_RANDOM_KEY = 20


class ApiKeys:
    """The keys in a file of `TENANT KEY` lines. With no file, every caller is let in.

    Only the keys' SHA-256 digests are kept and compared. So the time that a comparison takes tells
    nothing of how much of a key is right.
    """

    def __init__(self, path: Path | None) -> None:
        """Raises `ValueError`, which names a line and never quotes it."""
        self._tenants: dict[bytes, str] = {}
        try:
            lines = path.read_text(encoding="utf-8-sig").splitlines() if path else []
        except UnicodeError:
            raise ValueError("the file must be saved as UTF-8") from None
        for number, line in enumerate(lines, 1):
            if words := list(takewhile(lambda word: not word.startswith("#"), line.split())):
                self._add(words, f"line {number}")
        if path and not self._tenants:
            raise ValueError("the file holds no key; it needs a line TENANT KEY for each")

    def __bool__(self) -> bool:
        return bool(self._tenants)

    def tenant_of(self, authorization: bytes) -> str:
        if not self._tenants:
            return keys.DEFAULT_TENANT
        scheme, _, key = authorization.partition(b" ")
        tenant = self._tenants.get(hashlib.sha256(key.strip()).digest())
        if tenant is None or scheme.lower() != b"bearer":
            message = "this needs a valid key, in the header Authorization: Bearer KEY"
            raise HttpError(401, "invalid_api_key", message)
        return tenant

    def _add(self, words: list[str], where: str) -> None:
        if len(words) != 2:
            raise ValueError(f"{where} must have two words, TENANT KEY, and has {len(words)}")
        tenant, key = words
        try:
            keys.check_tenant_name(tenant)
        except ValueError:
            raise ValueError(f"{where}: a tenant's name is {keys.NAME_RULE}") from None
        if len(key) < _SHORTEST_RANDOM_KEY <= len(tenant):
            raise ValueError(f"{where} has a long name and a short key; the tenant comes first")
        if not re.fullmatch(r"[!#-&(-~]+", key):
            raise ValueError(f"{where}: a key must be printable ASCII, with no quotes")
        if self._tenants.setdefault(hashlib.sha256(key.encode()).digest(), tenant) != tenant:
            raise ValueError(f"{where} gives an earlier line's key to another tenant")
