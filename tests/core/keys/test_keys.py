import hashlib
import hmac
import re
import struct
from array import array
from pathlib import Path

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from kvatlas_core.keys import chain_keys, pack_tokens, root_seed, stable_hash


def keyed(key, message):
    return int.from_bytes(hmac.digest(key, message, hashlib.sha256)[:8], "little")


def published_keys(tokens, lora="", salt="", secret=b"", media=()):
    """docs/reference/keys.md, written out with the xxhash package."""
    names = b"".join(struct.pack("<I", len(n.encode())) + n.encode() for n in (lora, salt))
    seed, keys = keyed(secret, names), []
    for start in range(0, len(tokens) - 15, 16):
        for offset, media_id in sorted(media):
            if start <= offset < start + 16:
                seed = keyed(struct.pack("<Q", seed), media_id.encode())
        seed = xxhash.xxh64_intdigest(struct.pack("<16I", *tokens[start : start + 16]), seed)
        keys.append(seed)
    return keys


def our_keys(tokens, lora="", salt="", secret=b"", media=()):
    return list(array("Q", chain_keys(pack_tokens(tokens), root_seed(lora, salt, secret), media)))


@given(
    st.lists(st.integers(0, 2**32 - 1), min_size=17, max_size=100),
    st.text(),
    st.text(),
    st.binary(),
    st.data(),
)
def test_chain_agrees_with_the_xxhash_package(tokens, lora, salt, secret, data):
    media = data.draw(st.lists(st.tuples(st.integers(0, len(tokens) - 1), st.text()), max_size=4))
    arguments = tokens, lora, salt, secret, media
    assert our_keys(*arguments) == published_keys(*arguments)


@pytest.mark.parametrize(
    ("case", "arguments"),
    [
        ("Plain", {}),
        ("LoRA", {"lora": "sql"}),
        ("Salt", {"salt": "tenant-a"}),
        ("Secret", {"lora": "sql", "salt": "tenant-a", "secret": b"s3cret"}),
        ("Media", {"media": [(20, "img-1")]}),
    ],
)
def test_published_vectors_hold(case, arguments):
    page = (Path(__file__).parents[3] / "docs/reference/keys.md").read_text()
    row = next(line for line in page.splitlines() if line.startswith(f"| {case}"))
    published = [int(key, 16) for key in re.findall(r"`([0-9a-f]{16})`", row)]
    assert our_keys(list(range(40)), **arguments) == published


def test_names_cannot_run_into_each_other():
    assert len({root_seed("ab", "c"), root_seed("a", "bc"), root_seed("abc", None)}) == 3


def test_shards_are_hashed_as_in_every_release():
    assert stable_hash("node-0") == 0xD6FFA424D9FEFEEF


@pytest.mark.parametrize(
    "convert",
    [
        tuple,
        lambda tokens: array("I", tokens),
        lambda tokens: array("q", tokens),
        lambda tokens: list(np.array(tokens)),
        lambda tokens: np.array(tokens, dtype=np.int32),
        lambda tokens: np.array(tokens, dtype=np.uint16),
        lambda tokens: np.array(tokens, dtype=">i4"),
        lambda tokens: np.repeat(np.array(tokens), 2)[::2],
        lambda tokens: np.repeat(np.array(tokens, dtype=np.uint32), 2)[::2],
    ],
)
def test_every_container_packs_alike(convert):
    tokens = list(range(300, 350))
    assert pack_tokens(convert(tokens)) == struct.pack("<50I", *tokens)


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [
        ([1, -1], "token 1 is -1"),
        ([2**32], "token 0 is 4294967296"),
        ([1, 2, 3.0], "token 2 is 3.0"),
        ([None], "token 0 is None"),
        (np.array([5, -7]), "token 1 is -7"),
        (np.array([1.5]), "token 0 is"),
        (np.zeros((2, 2), dtype=int), "one dimension"),
        ("some text", "not str"),
        (b"some text", "not bytes"),
        (None, "not NoneType"),
    ],
)
def test_bad_tokens_are_named(tokens, cause):
    with pytest.raises(ValueError, match=cause):
        pack_tokens(tokens)
