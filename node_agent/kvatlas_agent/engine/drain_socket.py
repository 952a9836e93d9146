"""Both ends of the Unix socket on which `kvatlas node drain --local` reaches an agent.

It lies in the agent's data directory, so only that directory's owner on this host can use it.
A connection carries one line of JSON each way.
"""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from kvatlas import InvalidRequestError, KvatlasError, SetupError, UnavailableError
from kvatlas_agent.config import default_data_dir

_NAME = "drain.sock"
_TIMEOUT_S = 10.0

_log = logging.getLogger(__name__)


Action = Literal["drain", "undrain", "look"]


class DrainCommand(Struct):
    action: Action
    # The id of the engine's first node. None will do if the agent has only one engine.
    node: str | None = None


class Answer(Struct):
    nodes: list[str] = []
    waiting_for: str = ""  # why a drained engine may not be stopped yet
    error: str = ""


@contextlib.asynccontextmanager
async def listening(
    data_dir: Path, handle: Callable[[DrainCommand], Answer]
) -> AsyncIterator[None]:
    """Serve drain commands. The caller holds the directory's lock, so any socket there is stale."""

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            try:
                line = await asyncio.wait_for(reader.readline(), _TIMEOUT_S)
                answer = handle(msgspec.json.decode(line, type=DrainCommand))
            except (ValueError, msgspec.DecodeError, KvatlasError) as error:
                answer = Answer(error=str(error))
            writer.write(msgspec.json.encode(answer) + b"\n")

    with contextlib.ExitStack() as opened:
        listener = opened.enter_context(socket.socket(socket.AF_UNIX))
        try:
            with _address(data_dir) as address:
                address.unlink(missing_ok=True)
                listener.bind(str(address))
                address.chmod(0o600)  # restrict access before the socket starts to listen
        except OSError as error:
            _log.warning("a local drain cannot work: no socket in %s: %s", data_dir, error.strerror)
        else:
            opened.callback((await asyncio.start_unix_server(serve, sock=listener)).close)
        yield


def ask(data_dir: Path, command: DrainCommand) -> Answer:
    """Send a command to the agent. Raises UnavailableError if it does not answer."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, _address(data_dir) as address:
            connection.settimeout(_TIMEOUT_S)
            connection.connect(str(address))
            connection.sendall(msgspec.json.encode(command) + b"\n")
            with connection.makefile("rb") as reply:
                answer = msgspec.json.decode(reply.readline(), type=Answer)
    except PermissionError:
        raise SetupError(f"{data_dir} belongs to another user: run this as the agent's") from None
    except (OSError, msgspec.DecodeError) as error:
        if not (data_dir / _NAME).exists():
            raise SetupError(f"no agent has used {data_dir}: give its --data-dir") from None
        raise UnavailableError(f"the agent of {data_dir} does not answer: {error}") from None
    if answer.error:
        raise InvalidRequestError(answer.error)
    return answer


def find_agent(node: str) -> Path:
    """The default data directory of the agent that follows a node.

    Such a directory is named after its agent's first engine or source, so all of them are tried.
    """
    likely = default_data_dir(node)
    folders = sorted(path.parent for path in likely.parent.glob(f"*/{_NAME}"))
    silent: dict[Path, UnavailableError] = {}
    for folder in sorted(folders, key=lambda each: each != likely):
        try:
            ask(folder, DrainCommand("look", node))
            return folder
        except UnavailableError as error:
            silent[folder] = error
        except InvalidRequestError:  # it follows other engines
            continue
    if likely in silent or 0 < len(silent) == len(folders):  # the agent may be restarting
        raise next(iter(silent.values()))
    raise SetupError(
        f"no agent of this user follows {node!r}: check the id, or give the agent's --data-dir"
    )


@contextlib.contextmanager
def _address(data_dir: Path) -> Iterator[Path]:
    """A socket's path may have only 107 bytes, so it is named through the open directory."""
    folder = os.open(data_dir, os.O_PATH | os.O_DIRECTORY)
    try:
        yield Path(f"/proc/self/fd/{folder}/{_NAME}")
    finally:
        os.close(folder)
