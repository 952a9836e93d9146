"""A server's life from start to stop."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import AsyncIterator
from pathlib import Path

from kvatlas import SetupError, UnavailableError
from kvatlas.transport.channels import split_address
from kvatlas_proto.v1.registry_pb2 import View
from kvatlas_server.api.access import refuse_unprotected_ports
from kvatlas_server.api.listen import Ports
from kvatlas_server.app import App
from kvatlas_server.config import Etcd, ServerConfig
from kvatlas_server.registry.migration import move_to_etcd, refuse_if_moved
from kvatlas_server.registry.rocksdb import LocalRegistry
from kvatlas_serving.ports import check_free

BackgroundTasks = list[asyncio.Task[None]]

_LINGER_S = 0.3  # for clients and servers to hear that this server has left

log = logging.getLogger(__name__)


async def serve(config: ServerConfig, stop: asyncio.Event) -> None:
    refuse_unprotected_ports(config)
    check_free("--listen", config.listen)
    app = App(config)
    ports = Ports(config, app.call_guard, app.services, app.http)
    data_dir, etcd = config.data_dir, config.etcd
    registry = _in_cluster(app, etcd, data_dir, stop) if etcd else _alone(app, data_dir)
    upkeep = (
        app.run_maintenance(),
        app.store_retention_clocks(),
        app.homes.watch(),
        app.node_feed.keep_pushing(),
        ports.follow_certificates(),
    )
    background = [asyncio.create_task(job) for job in upkeep]
    stopped = asyncio.create_task(stop.wait())
    try:
        await ports.open_http()
        async with registry as registry_tasks:
            watches = app.restores.watch(), app.empty_pools.watch()
            background += [*registry_tasks, *map(asyncio.create_task, watches)]
            if not stop.is_set():
                await ports.open_grpc()
                gc.freeze()  # what start-up allocated lives for good; collections need not walk it
                await ports.set_serving(True)
                log.info("serving on %s", config.listen)
            done, _ = await asyncio.wait(
                [stopped, *background], return_when=asyncio.FIRST_COMPLETED
            )
            for task in done:
                task.result()  # a background task ends only through a bug, which must be raised
            await ports.set_serving(False)
    finally:
        for task in (stopped, *background):
            task.cancel()
        await ports.close()
        await app.servers.close()
    log.info("stopped")


@contextlib.asynccontextmanager
async def _alone(app: App, data_dir: Path) -> AsyncIterator[BackgroundTasks]:
    with contextlib.closing(LocalRegistry(data_dir)) as local:
        refuse_if_moved(data_dir)
        app.committer.store = local
        app.views.adopt(View(registry=local.registry))
        yield []


@contextlib.asynccontextmanager
async def _in_cluster(
    app: App, etcd: Etcd, data_dir: Path, stop: asyncio.Event
) -> AsyncIterator[BackgroundTasks]:
    # Imported here, so that a lone server does not carry an HTTP client.
    from kvatlas_server.cluster.membership import Membership
    from kvatlas_server.registry.etcd import EtcdRegistry

    address = app.servers.address
    if split_address(address)[0] in ("0.0.0.0", "::"):
        raise SetupError(f"others cannot reach this server at {address}: set --advertise HOST:PORT")
    registry = app.committer.store = EtcdRegistry(etcd, app.views)
    membership = Membership(etcd, address)

    def why_outdated() -> str:
        # When etcd itself is down nothing can change, and the servers still hear one another.
        if membership.leased or app.servers.hears_majority():
            return ""
        return "this server is cut off from etcd and from most servers, so it may be out of date"

    app.call_guard.why_outdated = why_outdated
    complaint = ""
    while not stop.is_set():
        try:
            await move_to_etcd(data_dir, registry.replace)
            await registry.refresh()  # so that a registry we cannot read stops us before we join
            await membership.join()
            await registry.refresh()
            break
        except UnavailableError as error:
            if complaint != str(error):
                log.warning("waiting to join the cluster: %s", error)
            complaint = str(error)
            await asyncio.sleep(0.25)
    registry.follow()
    renewing = asyncio.create_task(membership.keep_alive(registry.refresh))
    try:
        yield [renewing]
        if app.servers.links and await membership.announce_leaving():
            await app.homes.wait_for_replacements()
    finally:
        renewing.cancel()
        await membership.leave()
        await asyncio.sleep(_LINGER_S)
        registry.close()
