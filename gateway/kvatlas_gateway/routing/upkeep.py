"""Opens a dispatcher, and keeps it up to date while a door runs."""

import asyncio
import contextlib
import logging
import resource
import sys
from collections.abc import AsyncIterator, Callable, Iterator

from kvatlas import AsyncClient, SetupError
from kvatlas_gateway.config import RoutingConfig
from kvatlas_gateway.routing.bearer import Bearer
from kvatlas_gateway.routing.catalog import Catalog
from kvatlas_gateway.routing.dispatcher import Dispatcher
from kvatlas_gateway.routing.engines import Engines, open_session

_REFRESH_S = 1.0

log = logging.getLogger("kvatlas.gateway")


@contextlib.asynccontextmanager
async def open_dispatcher(
    config: RoutingConfig, engine_timeout_s: float = 600
) -> AsyncIterator[Dispatcher]:
    """Meanwhile it keeps the catalog fresh, and does its `chores` every second."""
    if config.api_keys_file and not config.secret:
        raise SetupError(
            "--api-keys-file needs a fleet secret, or a tenant's cache salt would follow from its "
            "name: make one with `openssl rand -hex 32`, and give it to every agent, server and "
            "router as --key-secret-file or KVATLAS_KEY_SECRET"
        )
    # By default, a thread that examines a large body holds up the event loop for 5 ms at a time.
    sys.setswitchinterval(0.0005)
    _raise_file_limit()
    bearer = Bearer(config.engine_api_key, config.engine_api_key_file, "the engine API key")
    async with contextlib.AsyncExitStack() as opened:
        session = await opened.enter_async_context(open_session(config.engine_tls))
        atlas = AsyncClient(
            config.servers, zone=config.zone, credentials=config.credentials, secret=config.secret
        )
        opened.push_async_callback(atlas.close)
        dispatcher = Dispatcher(config, atlas, Engines(session, bearer, engine_timeout_s))
        opened.push_async_callback(dispatcher.close)
        # Two tasks, so that a key is revoked on time even while no server answers.
        for upkeep in (_refresh(dispatcher.catalog), _repeat(dispatcher.chores)):
            opened.callback(asyncio.create_task(upkeep).cancel)
        yield dispatcher


def _raise_file_limit() -> None:
    """A request takes up to three sockets, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


async def _refresh(catalog: Catalog) -> None:
    while True:
        with _surviving():
            await catalog.refresh()
        await asyncio.sleep(_REFRESH_S)


async def _repeat(chores: list[Callable[[], None]]) -> None:
    while True:
        await asyncio.sleep(_REFRESH_S)
        for chore in chores:
            with _surviving():
                chore()


@contextlib.contextmanager
def _surviving() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception("upkeep failed, and will be tried again")
