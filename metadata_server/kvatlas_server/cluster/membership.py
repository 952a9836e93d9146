"""This server's own entry in the server list, kept alive by an etcd lease."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

from kvatlas import UnavailableError
from kvatlas_server.config import Etcd
from kvatlas_server.registry.etcd import LEAVING, MEMBERS, SERVING
from kvatlas_server.registry.etcd_client import EtcdClient

LEASE_S = 5
_RENEW_S = 1.0

log = logging.getLogger(__name__)


class Membership:
    """Renewals start on the event loop, so a server whose loop is stuck loses its lease."""

    def __init__(self, config: Etcd, address: str) -> None:
        self._etcd = EtcdClient(config)
        self._key = MEMBERS + address
        self._value = SERVING
        self._lease = 0
        self._leased_until = float("-inf")
        self._displaced = False
        self._lock = asyncio.Lock()

    @property
    def leased(self) -> bool:
        """Whether the lease is live.

        If so, no registry change completes until this server has it.
        """
        return time.monotonic() < self._leased_until

    async def join(self) -> None:
        async with self._lock:
            asked_at = time.monotonic()
            await asyncio.to_thread(self._enter)
            self._leased_until = asked_at + LEASE_S

    async def keep_alive(self, catch_up: Callable[[], Awaitable[None]]) -> None:
        """`catch_up` reads the changes that were made while this server had no lease."""
        while True:
            await asyncio.sleep(_RENEW_S)
            # The etcd watch has already logged the outage.
            with contextlib.suppress(UnavailableError):
                async with self._lock:
                    asked_at = time.monotonic()
                    await asyncio.to_thread(self._renew)
                if not self.leased:
                    await catch_up()
                self._leased_until = asked_at + LEASE_S

    async def announce_leaving(self) -> bool:
        """Tell the cluster that this server is leaving. False if etcd cannot be reached."""
        self._value = LEAVING
        try:
            await self.join()
        except UnavailableError:
            return False
        return True

    async def leave(self) -> None:
        with contextlib.suppress(UnavailableError):  # the lease will run out
            if self._lease:
                await asyncio.to_thread(self._etcd.revoke, self._lease)

    def _enter(self) -> None:
        lease = self._etcd.grant(LEASE_S)
        self._etcd.put(self._key, self._value, lease)
        self._lease = lease

    def _renew(self) -> None:
        # A lease stays alive even if its key was deleted or overwritten, so check the key too.
        holder = self._etcd.lease_of(self._key) if self._etcd.renew(self._lease) else None
        if holder is None:
            log.warning("etcd no longer lists this server; joining again")
            self._enter()
        elif holder != self._lease and not self._displaced:
            address = self._key.removeprefix(MEMBERS)
            log.error("another server has joined as %s; give each its own --advertise", address)
        self._displaced = holder not in (None, self._lease)
