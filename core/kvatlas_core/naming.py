"""Names a few of many nodes in a message."""

from collections.abc import Sequence


def some_of(names: Sequence[str], most: int = 4) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more or "no node"
