"""Whether more agents may yet connect, so that an unknown pool may exist after all."""

import logging
import time

_WAIT_S = 60.0
_WARN_EVERY_S = 60.0

log = logging.getLogger(__name__)


class ExpectedAgents:
    """Agents are expected for a minute after a start, and while some are refused as outdated.

    Meanwhile routers keep the nodes that they know, and place requests by themselves.
    """

    def __init__(self) -> None:
        self._until = time.monotonic() + _WAIT_S
        self._warned_at = float("-inf")

    def any(self) -> bool:
        return time.monotonic() < self._until

    def note_mismatch(self, caller: str) -> None:
        now = time.monotonic()
        self._until = now + _WAIT_S
        if now - self._warned_at > _WARN_EVERY_S:
            self._warned_at = now
            log.warning("refused the agent or server at %s, which runs another kvatlas", caller)
