"""Reading the files that users bring."""

import json
import os
from pathlib import Path

from kvatlas.transport.errors import SetupError

File = str | os.PathLike[str]


def read_file(file: File) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {os.fspath(file)}: {error.strerror}") from None


def decode_text(content: bytes, errors: str = "replace") -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    return content.decode(json.detect_encoding(content), errors)
