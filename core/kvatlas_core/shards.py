"""Who holds what in a cluster. Servers, agents and clients all compute it from the same view."""

from collections.abc import Iterable
from typing import NamedTuple

from kvatlas_core.keys import stable_hash

HOME_SHARD = 0  # its owners also keep the pool-wide state: load, bookings, sessions, rankings
COPIES = 2  # a primary and a standby


class Server(NamedTuple):
    address: str
    leaving: bool = False


def shard_of(node: str, shards: int) -> int:
    return stable_hash(node) % shards if shards > 1 else 0


def preference(servers: Iterable[Server], model: str, shard: int) -> list[str]:
    """Every server's address, in the order in which to ask for a shard.

    This is rendezvous hashing, so a new server takes over 1/n of the shards and moves no others.
    """
    ranked = sorted(servers, key=lambda m: (m.leaving, stable_hash(m.address, model, str(shard))))
    return [server.address for server in ranked]


def owners(servers: Iterable[Server], model: str, shard: int) -> list[str]:
    """The primary and the standby of a shard."""
    return preference(servers, model, shard)[:COPIES]
