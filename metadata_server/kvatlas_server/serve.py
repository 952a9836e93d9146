"""A server's life from start to stop."""

import asyncio
import gc
import logging
from contextlib import AsyncExitStack

from kvatlas_proto.v1.registry_pb2 import View
from kvatlas_server.access import refuse_open_doors
from kvatlas_server.config import ServerConfig
from kvatlas_server.listen import Ports, check_free
from kvatlas_server.local_registry import LocalRegistry
from kvatlas_server.state import State

log = logging.getLogger(__name__)


async def serve(config: ServerConfig, stop: asyncio.Event) -> None:
    refuse_open_doors(config)
    check_free("--listen", config.listen)
    state = State(config)
    ports = Ports(state)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(state.peers.close)
        stack.push_async_callback(ports.close)
        await ports.open_http()
        local = state.store = LocalRegistry(config.data_dir)
        stack.callback(local.close)
        state.views.adopt(View(registry=local.registry))
        await ports.open_grpc()
        # What start-up allocated lives for good, and full collections should not walk it.
        gc.freeze()
        async with asyncio.TaskGroup() as tasks:
            chores = [tasks.create_task(c) for c in (state.keep_up(), state.homes.keep_watch())]
            await ports.set_serving(True)
            log.info("serving on %s", config.listen)
            await stop.wait()
            await ports.set_serving(False)
            for chore in chores:
                chore.cancel()
    log.info("stopped")
