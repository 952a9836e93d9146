"""Decompresses, decodes and parses a trace file into JSON rows, for every format."""

import io
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import webencodings
from xopen import xopen

from kvatlas import SetupError

T = TypeVar("T")

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
Time = Annotated[float, msgspec.Meta(ge=0, le=1e19)]

LACKS_PREFIXES = (
    "Times and lengths alone do not say which prompts share a prefix, so they give no hit rate."
)
WHAT_WORKS = (
    "What works is JSON Lines or one JSON array of: a recording from `kvatlas gateway --record`; "
    "Mooncake, aiperf, Bailian or coding-agent rows with `hash_ids`; `tokens`; "
    "or request bodies, with --tokenizer"
)
_ENCODINGS = "Save a trace as UTF-8, or as UTF-16 with a byte order mark."
_CHUNK_BYTES = 2**16
_BLANKS = re.compile(r"[\s\ufeff]*")


class Line(NamedTuple):
    place: str  # such as "line 3", or "item 3" of an array
    row: Any


class BadRowError(Exception):
    def __init__(self, line: Line, cause: object) -> None:
        super().__init__(f"{line.place}: {cause}")


def convert(line: Line, kind: type[T]) -> T:
    try:
        return msgspec.convert(line.row, kind, strict=False)
    except msgspec.ValidationError as error:
        raise BadRowError(line, error) from None


def drain(items: list[T]) -> Iterator[T]:
    """Empties the list in order, so that each item's memory is freed once it has been used."""
    items.reverse()
    while items:
        yield items.pop()


def json_rows(path: Path, unfinished: Callable[[str], bool], notes: list[str]) -> Iterator[Line]:
    """Yields the rows of JSON Lines, of indented JSON objects, or of JSON arrays.

    A line that is not JSON is an error. If `unfinished` says that its writer was interrupted,
    the line is skipped with a note instead.
    """
    items = 0
    for line in _values(path, unfinished, notes):
        # A list of numbers is itself a row, of token ids.
        if isinstance(line.row, list) and all(isinstance(row, dict | list) for row in line.row[:1]):
            for row in line.row:
                items += 1
                yield Line(f"item {items}", row)
        else:
            yield line


def _values(path: Path, unfinished: Callable[[str], bool], notes: list[str]) -> Iterator[Line]:
    texts, begun = _text_lines(path), False
    for number, text in enumerate(texts, 1):
        # Concatenated files can have a byte order mark at the start of any line.
        if not (content := text.lstrip("\ufeff").strip()):
            continue
        try:
            row = msgspec.json.decode(content)
        except (msgspec.DecodeError, RecursionError) as error:
            if unfinished(content):
                notes.append(f"Left out line {number}, which was not written to its end.")
                continue
            if begun:
                raise _not_json(number, error) from None
            if not content.startswith(("{", "[")) or "\0" in content:
                raise _not_a_trace(path, [content, *islice(texts, 5)]) from None
            yield from _indented("".join(chain("\n" * (number - 1), [text], texts)))
            return
        begun = True
        yield Line(f"line {number}", row)


def _indented(text: str) -> Iterator[Line]:
    decoder, number, counted, end = json.JSONDecoder(), 1, 0, 0
    while (blanks := _BLANKS.match(text, end)) and (start := blanks.end()) < len(text):
        number, counted = number + text.count("\n", counted, start), start
        try:
            row, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # The parser may fail lines after the row's start, so report both positions.
            where = f"{error.msg} at line {error.lineno}, column {error.colno}"
            raise _not_json(number, where) from None
        except (RecursionError, ValueError) as error:
            raise _not_json(number, error) from None
        yield Line(f"line {number}", row)


def _not_json(number: int, cause: object) -> BadRowError:
    message = f"expected one JSON row a line, or one JSON array; {cause}"
    return BadRowError(Line(f"line {number}", None), message)


def _not_a_trace(path: Path, opening: list[str]) -> SetupError:
    """The error for a file that is not JSON, such as the CSV traces of Azure and BurstGPT."""
    text = "".join(opening)
    is_table = any(sum(mark in line for line in opening) > 1 for mark in ",;\t")
    if is_table and not set(text) & set("{\0") and "hash_ids" not in text:
        lacks = "is a CSV table without block ids (`hash_ids`), tokens or prompts"
        return SetupError(f"{path} {lacks}. {LACKS_PREFIXES} {WHAT_WORKS}")
    cause = f"it begins with {opening[0][:40]!r}"
    advice = f"{_ENCODINGS} {WHAT_WORKS}" if "\0" in text else WHAT_WORKS
    return SetupError(f"{path} is not JSON: {cause}. {advice}")


def _text_lines(path: Path) -> Iterator[str]:
    """Streams the lines of a plain or compressed file."""
    try:
        # xopen trusts a file's suffix over its content, so it is given a handle without a name.
        with (
            path.open("rb") as named,
            open(named.fileno(), "rb", closefd=False) as file,
            xopen(file, "rb", threads=0) as stream,
        ):
            chunks = iter(partial(stream.read, _CHUNK_BYTES), b"")
            yield from _split_lines(webencodings.iter_decode(chunks, "utf-8", "strict")[0])
    except UnicodeDecodeError as error:
        nearby = error.object[max(error.start - 20, 0) : error.end + 20]
        cause = f"it is not valid {error.encoding.upper()} text ({error.reason} in {nearby!r})"
        raise SetupError(f"cannot read {path}: {cause}. {_ENCODINGS} {WHAT_WORKS}") from None
    except Exception as error:  # each decompressor raises its own exception types
        raise SetupError(f"cannot read {path}: {getattr(error, 'strerror', '') or error}") from None


def _split_lines(chunks: Iterator[str]) -> Iterator[str]:
    """Regroups chunks of text into lines. CR and CRLF become LF."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    pending: list[str] = []
    for chunk in chunks:
        *ends, rest = newlines.decode(chunk).split("\n")
        for end in ends:
            line, pending = "".join([*pending, end, "\n"]), []
            yield line
        pending.append(rest)
    line, pending = "".join(pending), []
    yield line
