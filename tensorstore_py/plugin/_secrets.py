"""Keeps credentials out of messages and reprs."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?'\"]*)\?[^\s'\"]*=(?:(?!::)[^\s'\"])*")
_SECRET_OPTION = re.compile(r"key|secret|token|passw|credential|auth|cookie|signature", re.I)
_SHORTEST_SECRET = 4


def redact(text: str) -> str:
    """Remove user names, passwords and query strings from the URLs in `text`."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))


def scrub(text: str, storage_options: Mapping[str, Any]) -> str:
    """Remove from another library's message whatever could be a credential."""
    for secret in sorted(_secrets(storage_options, sensitive=False), key=len, reverse=True):
        text = text.replace(secret, "***")
    return redact(text)


def _secrets(value: object, *, sensitive: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets(item, sensitive=sensitive or bool(_SECRET_OPTION.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, sensitive=sensitive)
    elif sensitive and isinstance(value, str) and len(value) >= _SHORTEST_SECRET:
        yield value
