"""The parts of a running server, wired together, and their periodic maintenance."""

import asyncio
import contextlib
import logging
import time
from functools import partial

from kvatlas import KvatlasError
from kvatlas_server.api.access import Access, cluster_credentials
from kvatlas_server.api.admin_service import AdminService
from kvatlas_server.api.http import http_app
from kvatlas_server.api.peer_service import PeerService
from kvatlas_server.api.router_service import RouterService
from kvatlas_server.api.status_service import StatusService
from kvatlas_server.api.streams import CallGuard
from kvatlas_server.api.uplink_service import UplinkService
from kvatlas_server.cluster.commit import Committer
from kvatlas_server.cluster.holdings import Holdings
from kvatlas_server.cluster.homes import Homes
from kvatlas_server.cluster.names import Names
from kvatlas_server.cluster.node_feed import NodeFeed
from kvatlas_server.cluster.restores import Restores
from kvatlas_server.cluster.scaled_to_zero import EmptyPools
from kvatlas_server.cluster.servers import Servers
from kvatlas_server.config import ServerConfig
from kvatlas_server.pools.directory import Pools
from kvatlas_server.pools.expected_agents import ExpectedAgents
from kvatlas_server.pools.sharing import Sharing
from kvatlas_server.pools.uplink import Uplink
from kvatlas_server.queries.dispatcher import QueryDispatcher
from kvatlas_server.queries.local import LocalQueries
from kvatlas_server.queries.waiting import QueueWaiters
from kvatlas_server.registry.edits import store_clock
from kvatlas_server.registry.views import Views
from kvatlas_server.status.cluster_status import ClusterStatus
from kvatlas_server.status.history import PoolHistories
from kvatlas_server.status.metrics import exposition
from kvatlas_server.status.requests import RecentRequests

_TICK_S = 0.05
_REVIEW_S = 0.5
_TIDY_ENTRIES = 100_000  # about a millisecond of work
_CLOCK_MS = 300_000
_LONG_STALL_S = 2.0

log = logging.getLogger(__name__)


class App:
    def __init__(self, config: ServerConfig) -> None:
        address, limits = config.advertise or config.listen, config.limits
        self.views, self.pools = views, pools = Views(), Pools(config.policy, limits.queued)
        self.uplink = Uplink(pools, views.current, limits)
        self.sharing = Sharing(limits.nodes_per_agent)
        views.listeners[self.uplink.apply_view] = None
        self.servers = servers = Servers(address, cluster_credentials(config), views)
        holdings = Holdings(pools, servers)
        self.homes = homes = Homes(pools, servers, holdings)
        self.committer = Committer(views, servers)
        self.restores = Restores(views, self.committer)
        local = LocalQueries(pools, QueueWaiters(servers, homes), views, limits)
        names = Names(pools, servers)
        expected = ExpectedAgents()
        self.node_feed = feed = NodeFeed(pools, servers, expected.any)
        self.empty_pools = EmptyPools(pools, servers, feed, self.committer)
        self.dispatcher = dispatcher = QueryDispatcher(
            pools, local, servers, homes, names, expected, config.secret
        )
        self.status = status = ClusterStatus(pools, views, servers, homes, holdings)
        histories = PoolHistories(pools, servers, homes, names)
        self.call_guard = call_guard = CallGuard(
            Access(config.tokens), views, self.notice_stall, expected
        )
        self.services = [
            AdminService(call_guard, self.committer, dispatcher, holdings, homes),
            PeerService(call_guard, dispatcher, feed, holdings, homes, clustered=bool(config.etcd)),
            RouterService(call_guard, dispatcher, feed, holdings),
            StatusService(call_guard, status, histories, RecentRequests(pools, servers, names)),
            UplinkService(call_guard, self.uplink, self.sharing, self.restores),
        ]
        self.metrics = partial(
            exposition, pools, homes, views, dispatcher.meter, limits, call_guard.access.bad_lines
        )
        self.http = http_app(call_guard, status, histories, self.metrics)
        self._awake_at = time.monotonic()

    def notice_stall(self) -> None:
        """After a freeze, assume that the other servers have gone on without this one."""
        now = time.monotonic()
        stalled_s, self._awake_at = now - self._awake_at, now
        if stalled_s > _LONG_STALL_S and self.servers.links:
            log.warning("this server stood still for %.1f s; catching up", stalled_s)
            for pool in self.pools.values():
                pool.start_term()
            self.homes.reset_readiness()
            self.uplink.notice_silence(now, after_s=0)

    async def run_maintenance(self) -> None:
        """End leases, notice silent agents and free memory, a slice at a time."""
        reviewed_at = 0.0
        while True:
            await asyncio.sleep(_TICK_S)
            self.notice_stall()
            untidy = await self._expire_and_tidy()
            if (now := time.monotonic()) - reviewed_at >= _REVIEW_S:
                reviewed_at = now
                self.uplink.notice_silence(now)
                self.sharing.notice_silence(now)
                for pool in self.pools.values():
                    pool.tick(now)
                self.call_guard.reload_tokens()
                self.servers.warn_unreachable(now)
                if not untidy:
                    self.uplink.limit_memory()

    async def store_retention_clocks(self) -> None:
        """Save the retention clocks, so that a later home with a slow clock is not far behind."""
        while True:
            await asyncio.sleep(_REVIEW_S)
            for pool in list(self.pools.values()):
                reading = pool.clock.read(time.monotonic())
                due = reading - pool.rules.retention_clock > _CLOCK_MS
                if due and pool.evicts_by_priority() and self.homes.is_here(pool.model):
                    with contextlib.suppress(KvatlasError):
                        await self.committer.commit(pool.model, (), partial(store_clock, reading))

    async def _expire_and_tidy(self) -> bool:
        """True if there is more to do than fits in one tick."""
        deadline = time.monotonic() + _TICK_S
        untidy = False
        for pool in list(self.pools.values()):
            while pool.expire(time.monotonic()) | pool.fleet.index.tidy(_TIDY_ENTRIES):
                await asyncio.sleep(0)
                if time.monotonic() > deadline:
                    untidy = True
                    break
        return untidy
