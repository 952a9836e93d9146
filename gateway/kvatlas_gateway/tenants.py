"""Who is calling, by their API key."""

import hashlib
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path

from kvatlas_routing.errors import ApiError
from kvatlas_routing.request import Caller
from kvatlas_serving.key_files import KeyFile

_TENANT = re.compile(r"[\w.@-]+")
# The least length also keeps a heading, such as "tenant key", from becoming a valid key.
_KEY = re.compile(r"[A-Za-z0-9._~+/=-]{16,}")
_LIMIT = re.compile(r"priority=([+-]?[0-9]{1,9})")
_PRIORITY = re.compile(r"[+-]?[0-9]{1,9}")

PRIORITY_HEADER = "x-kvatlas-priority"


class Tenants:
    """Without a file of keys, every caller is the one tenant whose name is empty."""

    def __init__(self, path: Path | None) -> None:
        self._file = KeyFile(path, parse_api_keys) if path else None

    def identify(self, headers: Mapping[str, str]) -> Caller:
        """`headers` is looked up by names in lower case."""
        if not self._file:
            return Caller("", _asked_priority(headers))
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if owner := self._file.keys.get(_digest(key.strip())):
                return Caller(owner.tenant, max(_asked_priority(headers), owner.priority))
        raise ApiError(401, "The API key is missing or not known.", code="invalid_api_key")

    def reload(self) -> None:
        if self._file:
            self._file.reload()

    def bad_line(self) -> int:
        """The key file's first bad line: 0 if there is none, -1 if it is empty or unreadable."""
        return (min(self._file.faults) or -1) if self._file and self._file.faults else 0


def parse_api_keys(text: str) -> tuple[dict[bytes, Caller], dict[int, str]]:
    """Each key's tenant and most urgent priority by its digest, and the faults by line number."""
    owners: dict[bytes, Caller] = {}
    faults: dict[int, str] = {}
    disputed = set()
    for number, line in enumerate(unicodedata.normalize("NFC", text).splitlines(), 1):
        words = re.split(r"(?:^|\s)#", line)[0].split()
        if not words:
            continue
        if len(words) not in (2, 3) or not _TENANT.fullmatch(words[0]):
            faults[number] = "expected a tenant (letters, digits, ._@-), a space, a key"
        elif not _KEY.fullmatch(words[1]):
            faults[number] = "a key is 16 or more ASCII letters, digits or ._~+/=-"
        elif not (limit := _LIMIT.fullmatch(words[2] if words[2:] else "priority=0")):
            faults[number] = "only priority=N, with a whole number, may follow a key"
        else:
            owner, key = Caller(words[0], int(limit[1])), _digest(words[1])
            if owners.setdefault(key, owner) != owner:
                faults[number] = "this key already belongs to another tenant or priority"
                disputed.add(key)
    return {key: owner for key, owner in owners.items() if key not in disputed}, faults


def _asked_priority(headers: Mapping[str, str]) -> int:
    asked = headers.get(PRIORITY_HEADER, "").strip() or "0"
    if not _PRIORITY.fullmatch(asked):
        raise ApiError(400, "X-Kvatlas-Priority must be a whole number of at most 9 digits.")
    return int(asked)


def _digest(key: str) -> bytes:
    """Looking up a digest takes a time that tells nothing about the key."""
    return hashlib.sha256(key.encode(errors="replace")).digest()
