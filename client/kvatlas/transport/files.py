"""Reading the files that users bring."""

import os
from pathlib import Path

import webencodings

from kvatlas.transport.errors import SetupError

File = str | os.PathLike[str]


def read_file(file: File) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {os.fspath(file)}: {error.strerror}") from None


def decode_text(content: bytes, errors: str = "replace") -> str:
    """UTF-8, or UTF-16 with a byte order mark."""
    text: str = webencodings.decode(content, "utf-8", errors)[0]
    return text
