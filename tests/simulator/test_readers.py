import bz2
import gzip
import json
import lzma
import os
from pathlib import Path

import pytest

from kvatlas import SetupError
from kvatlas_sim.cache import pooled_hit_rate
from kvatlas_sim.readers import read_trace


def mooncake(timestamp, tokens, ids):
    return {"timestamp": timestamp, "input_length": tokens, "output_length": 5, "hash_ids": ids}


def turn(t, ids):
    return {"t": t, "type": "n", "in": 64 * len(ids) + 1, "out": 5, "hash_ids": ids}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


ROWS = [
    mooncake(1000, 1100, [0, 1, 2]),
    mooncake(1500, 1600, [0, 1, 3, 4]),
    mooncake(3000, 1100, [0, 1, 2]),
]
TEXT = lines(ROWS)
RECORDED = {"kvatlas_trace": 1, "model": "m", "input_length": 5, "blocks": ""}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "trace"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path, **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        "\ufeff" + TEXT.replace("\n", "\r\n\r\n  \r\n"),
        TEXT.replace("\n", "\r").rstrip(),
        TEXT.encode("utf-16"),
        lines(reversed(ROWS)),
        gzip.compress(TEXT.encode("utf-8-sig"), mtime=0),
        lzma.compress(TEXT.encode()),
        bz2.compress(TEXT.encode()),
    ],
    ids=["plain", "windows", "cr", "utf-16", "unsorted", "gzip", "xz", "bzip2"],
)
def test_a_trace_reads_the_same_however_it_was_saved(read, content):
    trace = read(content)
    assert [(job.time_s, job.tokens) for job in trace.jobs] == [(0, 1100), (0.5, 1600), (2, 1100)]
    assert pooled_hit_rate(trace, 10**9) == 2 * 1024 / 3800


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress, lzma.compress, bz2.compress])
def test_the_content_decides_how_a_trace_is_read_and_not_its_name(tmp_path, compress, encoding):
    (path := tmp_path / "trace.jsonl.gz").write_bytes(compress(f"\ufeff{TEXT}".encode(encoding)))
    assert [job.tokens for job in read_trace(path).jobs] == [1100, 1600, 1100]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT.encode() + b'{"note": "caf\xe9"}', r"not valid UTF-8 text .*caf\\xe9"),
        (TEXT.encode("utf-16")[:-1], "not valid UTF-16-LE text .truncated"),
        (TEXT.encode("utf-16-le"), "is not JSON"),
        (TEXT.encode("utf-16-be"), "is not JSON"),
        (TEXT.encode("utf-32"), "is not JSON"),
    ],
    ids=["latin-1", "cut", "utf-16-le", "utf-16-be", "utf-32"],
)
def test_other_encodings_are_refused_with_the_file_and_the_cause(read, content, cause):
    with pytest.raises(SetupError, match=f"/trace.*{cause}.* Save a trace as UTF-8"):
        read(content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_long_lines_and_unicode_separators_do_not_split_a_row(read, encoding):
    rows = [json.dumps(row | {"note": "é\u2028😀" * 30_000}, ensure_ascii=False) for row in ROWS]
    assert len(read("\r\n".join(rows).encode(encoding)).jobs) == 3
    with pytest.raises(SetupError, match="line 4: "):
        read("\r\n".join([*rows, "{"]).encode(encoding))


def test_a_compressed_trace_can_come_through_a_pipe():
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb"):
        os.write(writing, gzip.compress(TEXT.encode()))
        os.close(writing)
        assert len(read_trace(Path(f"/dev/fd/{reading}")).jobs) == 3


def test_the_block_size_is_inferred_or_given(read):
    text = lines([mooncake(0, 100, [*range(7)]), mooncake(1, 160, [*range(10)])])
    assert (read(text).block_size, read(text, block_size=15).block_size) == (16, 15)


def test_a_block_size_that_most_rows_contradict_is_refused(read):
    with pytest.raises(SetupError, match=r"line 1: 3 hash_ids do not fit 1100 .* --block-size"):
        read(TEXT, block_size=16)
    odd = lines([mooncake(0, 7_840, [*range(10)]), mooncake(1, 15_680, [*range(20)])])
    with pytest.raises(SetupError, match="--block-size"):
        read(odd)
    assert read(odd, block_size=784).block_size == 784
    assert len(read(TEXT + lines([mooncake(0, 9_000, [0])])).jobs) == 4


def test_an_id_matches_only_after_the_same_ids(read):
    trace = read(lines([mooncake(0, 1025, [1, -5, 9]), mooncake(1, 1025, [2, -5, 9])]))
    assert pooled_hit_rate(trace, 10**9) == 0


def test_conversations_keep_their_ids_apart_and_nest_their_subagents(read):
    subagent = {"t": 10, "type": "subagent", "requests": [turn(0, [7]), turn(4, [7, 8])]}
    conversation = {"block_size": 64, "requests": [turn(0, [1, 2]), subagent, turn(20, [1, 2, 3])]}
    assert [job.time_s for job in read(lines([conversation])).jobs] == pytest.approx(
        [0, 10, 14, 20]
    )
    twice = read(lines([conversation] * 2))
    assert len({job.time_s for job in twice.jobs}) == 8
    assert pooled_hit_rate(twice, 10**9) == 3 * 64 / (8 * 64 + 4)


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([1001, 1005], [1001, 1005]),
        ([1, 5], [1001, 1005]),
        ([1, 1500], [1001, 2500]),
        ([999.9999999, 1005], [1000, 1005]),
    ],
    ids=["absolute", "relative", "relative and long", "rounded"],
)
def test_a_subagents_times_may_be_absolute_or_relative(read, times, expected):
    subagent = {"t": 1000, "type": "subagent", "requests": [turn(t, [7]) for t in times]}
    trace = read(lines([{"requests": [turn(0, [1]), subagent]}]))
    assert [job.time_s for job in trace.jobs] == pytest.approx([0, *expected])


@pytest.mark.parametrize(
    "row", [list, lambda ids: {"tokens": ids}, lambda ids: {"prompt": [*map(float, ids)]}]
)
def test_token_ids_match_by_whole_grains(read, row):
    trace = read(lines([row([*range(50)]), row([*range(40), *range(100, 110)])]))
    assert (trace.block_size, pooled_hit_rate(trace, 10**9)) == (16, 0.32)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT + "\n{broken\n", "line 5: expected one JSON row a line"),
        (TEXT + '{"timestamp": 1}', "line 4: .*`input_length`"),
        (TEXT + lines([mooncake(-1, 10, [0])]), "line 4: .*timestamp"),
        (TEXT + lines([mooncake("nan", 10, [0])]), "line 4: .*timestamp"),
        (TEXT + lines([mooncake(1, 10, [0, 1, 2])]), "line 4: 3 hash_ids are too many"),
        (lines([{"tokens": [1]}, {"tokens": [1, -2]}]), "line 2: token 1 is -2"),
        (lines([{"tokens": [1]}, {"tokens": [1], "timestamp": 5}]), "line 2: either every row"),
        (lines([{"requests": [{"t": 3}]}]), "line 1: the request at t=3 needs"),
        (lines([{"requests": []}, {"requests": [], "block_size": 8}]), "line 2: block_size is 8"),
        (lines([{"requests": [], "hash_id_scope": "Global"}]), "'Global', not 'local' or 'global'"),
        (lines([RECORDED | {"time_s": 1.76e12}]), "line 1: `time_s` .* must be in seconds"),
        (lines([{"prompt": "hello"}]), "line 1: expected an object with"),
        ("[" * 100_000, "line 1: expected one JSON row a line"),
        ("\n\n", "holds no requests"),
        (gzip.compress(TEXT.encode())[:-20], "cannot read .*ended before"),
        (gzip.compress(TEXT.encode())[:10] + b"\xff" * 99, "cannot read"),
        (lzma.compress(TEXT.encode())[:30] + b"x" * 99, "cannot read"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "bytes",
)
def test_bad_input_is_named(read, content, message):
    with pytest.raises(SetupError, match=message):
        read(content)
