"""Each pool's tokenizer: the one that --tokenizer names, or else the one that its engines name."""

import asyncio
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from kvatlas import SetupError
from kvatlas_routing.catalog import Catalog
from kvatlas_routing.tokenize.tokenizer import Tokenizer, folder_at_hand

log = logging.getLogger("kvatlas.gateway")


def load_tokenizers(flags: Sequence[str]) -> dict[str, Tokenizer]:
    """By model, from `[MODEL=]SOURCE`. The one for all other models has an empty name."""
    sources: dict[str, str] = {}
    for flag in flags:
        model, source = (
            flag.split("=", 1) if "=" in flag and not Path(flag).is_dir() else ("", flag)
        )
        if not source or sources.setdefault(model, source) != source:
            raise SetupError(f"--tokenizer needs one folder or hub id for {model or 'all models'}")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would land in the log
    loaded = {source: Tokenizer(source) for source in set(sources.values())}
    for source, tokenizer in loaded.items():
        if not tokenizer.has_template:
            log.warning("%s has no chat template, so engines will tokenize its chats", source)
    return {model: loaded[source] for model, source in sources.items()}


class PoolTokenizers:
    def __init__(self, given: Mapping[str, Tokenizer], catalog: Catalog) -> None:
        self._given, self._catalog = given, catalog
        self._found: dict[str, asyncio.Future[Tokenizer | None]] = {}  # by folder or hub id

    def is_given(self, tokenizer: Tokenizer | None) -> bool:
        return tokenizer in self._given.values()

    def of(self, pool: str) -> Tokenizer | None:
        """None also while it is being loaded, which the first call starts."""
        if not (summary := self._catalog.pools.get(pool)):
            return None
        for name in (pool, *sorted(summary.aliases), "") if self._given else ():
            if name in self._given:
                return self._given[name]
        if not (source := summary.tokenizer):
            return None
        if source not in self._found:
            named = {each.tokenizer for each in self._catalog.pools.values()}
            self._found = {name: found for name, found in self._found.items() if name in named}
            self._found[source] = asyncio.get_running_loop().run_in_executor(None, _find, source)
        return self._found[source].result() if self._found[source].done() else None


def _find(source: str) -> Tokenizer | None:
    if not (folder := folder_at_hand(source)):
        log.info("the tokenizer %.200r is not on this host, so its engines tokenize", source)
        return None
    try:
        tokenizer = Tokenizer(folder)
    except SetupError as error:
        log.info("the engines of %.200r tokenize, since %s", source, error)
        return None
    log.info("tokenizing here with %.200r", source)
    return tokenizer
