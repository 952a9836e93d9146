"""Inflating a compressed request body, never past the limit on bodies."""

import gzip
import io
import sys
import zlib

from kvatlas_gateway.routing.errors import ApiError, body_too_large

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def inflate(content: bytes, encoding: str, limit: int) -> bytes:
    """`encoding` is the value of the Content-Encoding header."""
    try:
        match encoding.strip().lower():
            case "" | "identity":
                return content
            case "gzip" | "x-gzip":
                inflated = gzip.GzipFile(fileobj=io.BytesIO(content)).read(limit + 1)
            case "zstd":
                inflated = zstd.ZstdFile(io.BytesIO(content)).read(limit + 1)
            case "deflate":
                inflated = zlib.decompressobj().decompress(content, limit + 1)
            case _:
                raise ApiError(415, "Content-Encoding must be gzip, zstd or deflate.")
    except (OSError, EOFError, zlib.error, zstd.ZstdError):
        raise ApiError(400, "The body is cut off or wrongly encoded.") from None
    if len(inflated) > limit:
        raise body_too_large(limit)
    return inflated
