"""Where to cut a dead engine's output, so that the next engine adds exactly what is missing.

Tokens can be ahead of the text. An engine holds back half a character, text that may become a stop
string, and markup that its parsers take out. The caller never saw those tokens, so they may be
dropped and generated again.
"""

import re
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from kvatlas_routing.continuation.transcript import Transcript

_CONTEXT_TOKENS = 8  # of the prompt, since a token's text may depend on what is before it
_MOST_DROPPED = 16
# How special tokens and parsers' tags begin, which a stream leaves out.
_MARKUP = re.compile(r"<|\[(?![^A-Z/])")
_HALF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Cut(NamedTuple):
    tokens: int  # of the output, that are kept
    unsent_text: str = ""  # what they spell beyond the text that the caller has


async def find_cut(
    transcript: Transcript, stops: Sequence[str], spell: Callable[[list[int]], Awaitable[str]]
) -> Cut | None:
    """`spell` turns token ids into text. None if no cut is sure to be exact."""
    output, sent = transcript.output_ids, transcript.latest_text
    most = len(output) if transcript.shows_tokens else transcript.tokens_with_text
    if not most:
        return Cut(0)
    least = most if transcript.shows_tokens else max(most - _MOST_DROPPED, 1)
    context = transcript.prompt_ids[-_CONTEXT_TOKENS:]
    # Without stop strings, the last chunk that had text had all the text of its tokens.
    before, end, cut = await spell(context) if stops else "", None, None
    for kept in range(most, least - 1, -1):
        text = await spell([*context, *output[:kept]])
        if text.endswith(_HALF_A_CHARACTER):
            continue
        if not stops:
            if text.endswith(sent):
                return Cut(kept)
            continue
        end = end or _end_of_sent(text, before, transcript)
        if not end or len(text) < end:
            break
        held = text[end:]
        is_owed = not held or not (_MARKUP.search(held) or transcript.is_reasoning)
        if is_owed and not _ends_in_a_stop_string(text, stops):
            cut = Cut(kept, held)
    return cut


def _end_of_sent(text: str, before: str, transcript: Transcript) -> int | None:
    """The position in all the spelled text up to which the caller has it, if that is certain."""
    sent = transcript.latest_text
    if not transcript.has_reasoned:
        return len(before + sent) if text.startswith(before + sent) else None
    start = text.find(sent, len(before))
    return start + len(sent) if 0 <= start == text.rfind(sent) else None


def _ends_in_a_stop_string(text: str, stops: Sequence[str]) -> bool:
    """An engine looks for stop strings only in its own output, so it would miss one begun here."""
    return any(
        stop.startswith(text[-length:])
        for stop in stops
        for length in range(1, min(len(stop), len(text)) + 1)
    )
