"""The recordings of real engines in tests/captures, and what may be predicted of them."""

import base64
import json
import lzma
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "captures"
NAMES = sorted(path.name.removesuffix(".jsonl.xz") for path in FOLDER.glob("*.jsonl.xz"))


def read(name):
    return lzma.decompress((FOLDER / f"{name}.xz").read_bytes())


def steps(name):
    """Each message as its frames, and each request whose hit can be predicted as a dict."""
    unannounced = False  # an engine tells of a reset or restart only with its next request
    for row in map(json.loads, read(f"{name}.jsonl").splitlines()):
        if row["kind"] == "frames":
            unannounced = False
            yield [base64.b64decode(frame) for frame in row["frames"]]
        elif row["kind"] == "request":
            if not (unannounced or row.get("concurrent")):
                yield row
            unannounced = False
        elif row["kind"] in ("reset", "restart"):
            unannounced = True


def allowed(name, cached_tokens):
    """The predictions that count as right."""
    if "bigram" in name:
        return range(cached_tokens - 16, cached_tokens + 1)
    return [cached_tokens // 16 * 16]
