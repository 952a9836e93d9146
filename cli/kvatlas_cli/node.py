"""`kvatlas node`."""

import json
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from kvatlas import LimitError, SetupError, UnavailableError
from kvatlas_agent.engine.drain_socket import Action, Answer, DrainCommand, ask, find_agent
from kvatlas_cli.admin import call, print_change, printable
from kvatlas_cli.options import Connection, Json, new_app, with_connection
from kvatlas_core.naming import some_of
from kvatlas_proto.v1.admin_pb2 import NodeRequest
from kvatlas_proto.v1.router_pb2 import ListNodesRequest
from kvatlas_proto.v1.router_pb2_grpc import RouterStub
from kvatlas_proto.v1.types_pb2 import NODE_STATE_DOWN, NodeStatus

NodeId = Annotated[str, Argument(help="Its id, as `kvatlas status` shows it.")]
OptionalNodeId = Annotated[
    str | None,
    Argument(help="Its id, as `kvatlas status` shows it. Optional with --local and --data-dir."),
]
Local = Annotated[
    bool, Option("--local", help="Tell the node's agent on this host, instead of a server.")
]
DataDir = Annotated[
    Path | None, Option(help="With --local, that agent's --data-dir, if it was given one.")
]
InPool = Annotated[str, Option(help="Needed only if several pools have a node of that id.")]

_LOOK_S = 0.25
# A node must look idle for this long. An engine's counts are one heartbeat old, and a server that
# has just started knows of no request yet.
_QUIET_S = 2.0

app = new_app("Drain, undrain and remove nodes.")


@app.command()
@with_connection
def drain(
    connection: Connection,
    *,
    node: OptionalNodeId = None,
    model: InPool = "",
    all_ranks: Annotated[
        bool, Option("--all-ranks", help="Drain its engine's other ranks, NODE-dpN, too.")
    ] = False,
    local: Local = False,
    data_dir: DataDir = None,
    wait: Annotated[bool, Option("--wait", help="Return once its requests have ended.")] = False,
    timeout_s: Annotated[
        float, Option(min=0, help="When --wait fails. The node stays drained.")
    ] = 600,
    as_json: Json = False,
) -> None:
    """Send a node no new requests. The drain holds across its restarts.

    With --local it is a drain for a shutdown: it covers all the ranks of an engine on this host,
    takes no token, and ends when that engine restarts.
    """
    deadline = time.monotonic() + timeout_s
    waiting_for: Callable[[], str]
    if local:
        agent = _LocalAgent(node, data_dir)
        names = agent.tell("drain", retry_until=deadline if wait else 0)
        _print_local("Draining", names, as_json)
        waiting_for = agent.waiting_for
    else:
        names = [_required(node)]
        if all_ranks:
            rank = re.compile(re.escape(names[0]) + r"-dp\d+")
            names += [each.node for each in _list(connection, model) if rank.fullmatch(each.node)]
        for name in names:
            change = call(connection, "DrainNode", NodeRequest(node=name, model=model))
        print_change(f"Draining {some_of(names)}", change, as_json)
        waiting_for = partial(_requests_left, connection, names, model)
    if wait:
        if obstacle := _wait_until_idle(waiting_for, deadline):
            raise LimitError(f"{names[0]!r} is not idle after {timeout_s:g} s; {obstacle}")
        if not as_json:
            print(f"No request is left on {printable(some_of(names))}")


@app.command()
@with_connection
def undrain(
    connection: Connection,
    *,
    node: OptionalNodeId = None,
    model: InPool = "",
    local: Local = False,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Let a drained node take requests again. A drain made with --local needs --local."""
    if local:
        _print_local("Undrained", _LocalAgent(node, data_dir).tell("undrain"), as_json)
    else:
        change = call(connection, "UndrainNode", NodeRequest(node=_required(node), model=model))
        print_change(f"Undrained {node}", change, as_json)


@app.command()
@with_connection
def remove(
    connection: Connection, *, node: NodeId, model: InPool = "", as_json: Json = False
) -> None:
    """Forget a node now. It comes back only if its agent is restarted."""
    change = call(connection, "RemoveNode", NodeRequest(node=node, model=model))
    print_change(f"Removed {node}", change, as_json)


class _LocalAgent:
    def __init__(self, node: str | None, data_dir: Path | None) -> None:
        if not (data_dir or node):
            raise SetupError("--local needs the node's id, or the agent's --data-dir")
        self._node, self._data_dir = node, data_dir

    def tell(self, action: Action, retry_until: float = 0) -> list[str]:
        """Send a command and return the engine's nodes.

        It retries in case the agent is restarting.
        """
        while True:
            try:
                return self._ask(action).nodes
            except UnavailableError:
                if time.monotonic() >= retry_until:
                    raise
            time.sleep(_LOOK_S)

    def waiting_for(self) -> str:
        return self._ask("look").waiting_for

    def _ask(self, action: Action) -> Answer:
        self._data_dir = self._data_dir or find_agent(self._node or "")
        return ask(self._data_dir, DrainCommand(action, self._node))


def _print_local(outcome: str, names: list[str], as_json: bool) -> None:
    print(json.dumps({"nodes": names}) if as_json else f"{outcome} {printable(some_of(names))}")


def _required(node: str | None) -> str:
    if node is None:
        raise BadParameter("give the node's id, or --local", param_hint="NODE")
    return node


def _wait_until_idle(waiting_for: Callable[[], str], deadline: float) -> str:
    """Returns what is still in the way at the deadline, if anything."""
    busy_at = time.monotonic()
    while time.monotonic() - busy_at < _QUIET_S:
        try:
            obstacle = waiting_for()
        except UnavailableError as error:
            obstacle = str(error)
        if obstacle:
            busy_at = time.monotonic()
            if busy_at >= deadline:
                return obstacle
        time.sleep(_LOOK_S)
    return ""


def _list(connection: Connection, model: str) -> list[NodeStatus]:
    return list(call(connection, "ListNodes", ListNodesRequest(model=model), RouterStub).nodes)


def _requests_left(connection: Connection, names: list[str], model: str) -> str:
    left = sum(_requests(each) for each in _list(connection, model) if each.node in names)
    return f"requests left: {left}" if left else ""


def _requests(node: NodeStatus) -> int:
    """A node's open requests. The engine's count includes those that bypassed kvatlas."""
    counted = 0 if node.state == NODE_STATE_DOWN else node.load.running + node.load.waiting
    return max(node.bookings, counted)
