"""Inflating a compressed request body, never past the limit on bodies."""

import gzip
import io
import sys
import zlib

from kvatlas_routing.errors import ApiError, body_too_large


def inflate(content: bytes, encoding: str, limit: int) -> bytes:
    """`encoding` is the value of the Content-Encoding header."""
    # Imported here, since a plug-in that is installed with the client alone has no zstd.
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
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
