"""The ZeroMQ sockets of one publisher: live events, the connection's state, and replay."""

import asyncio
import contextlib
import logging
import math
import time

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from kvatlas import SetupError
from kvatlas_agent.engine.layout import Side, Source
from kvatlas_agent.engine.ranks import Ranks
from kvatlas_agent.host import Host
from kvatlas_agent.node import AgentNode

REPLAY_TIMEOUT_S = 1.5  # between two replies; an idle engine looks for requests every 0.1 s
_POLL_S = 1.0  # how often an idle engine is asked for a replay, in case its last batch was lost
_PAUSE_S = 0.01  # between the replays of one repair
_READ_S = 0.01  # the longest that one socket is read at a stretch
_BIND_AGAIN_S = 2.0
_BATCHES_AT_ONCE = 32
_END_OF_REPLAY = b"\xff" * 8
_OPENED = zmq.EVENT_CONNECTED | zmq.EVENT_ACCEPTED
_NOW, _EVENTS, _POLLIN = int(zmq.NOBLOCK), zmq.EVENTS, int(zmq.POLLIN)

Context = zmq.Context[zmq.Socket[bytes]]

_log = logging.getLogger(__name__)


class Subscriber:
    """`silence_s` is how long the publisher may leave ZeroMQ's pings unanswered."""

    def __init__(
        self, context: Context, source: Source, ranks: Ranks, host: Host, silence_s: float
    ) -> None:
        self._context = zmq.asyncio.Context.shadow(context)
        self._loop = asyncio.get_running_loop()
        self.source, self.ranks = source, ranks
        self._host = host
        self._listening = False
        self._bind_again_at = math.inf
        self.heard_at = 0.0
        self.disconnections = 0
        self.has_connected = False
        self.caught_up = asyncio.Event()  # set once the first replay has been tried
        self._connections: set[int] = set()
        self._newest_connection = -1
        self._replay_due = asyncio.Event()
        self._dealer: zmq.asyncio.Socket | None = None
        self._replay_is_untried = True

        self._socket = context.socket(zmq.SUB)
        self._socket.linger, self._socket.rcvhwm = 0, 10_000
        self._socket.ipv6 = "[" in source.events
        self._socket.heartbeat_ivl = int(silence_s * 250)
        self._socket.heartbeat_timeout = int(silence_s * 1000)
        self._socket.subscribe(b"")
        watched = _OPENED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        address = f"inproc://{id(self)}-{time.time_ns()}"
        self._monitor = self._socket.get_monitor_socket(watched, address)

    @property
    def is_connected(self) -> bool:
        return bool(self._connections)

    async def run(self) -> None:
        try:
            self._attach()
            self._loop.add_reader(self._monitor.fileno(), self._read)
            self._read()
            replay = self.source.replay
            await (self._replay_forever(replay) if replay else asyncio.Future())
        finally:
            self._socket.disable_monitor()
            for socket in self._socket, self._monitor:
                self._loop.remove_reader(socket.fileno())
                socket.close(0)
            self._close_dealer()

    def bind_if_freed(self) -> None:
        """Try again to bind a port that was taken.

        It may have been in use by an exiting agent, and not by the engine.
        """
        if not self.has_connected and time.monotonic() > self._bind_again_at:
            self._bind_again_at = math.inf
            with contextlib.suppress(zmq.ZMQError):
                self._socket.disconnect(self.source.events)
            self._attach()
            self._read()  # using a ZeroMQ socket can consume its descriptor's signal

    def _attach(self) -> None:
        endpoint, side = self.source.events, self.source.side
        if side is Side.NONE:
            return
        try:
            if side is not Side.CONNECT:
                self._socket.bind(endpoint.replace("//localhost:", "//127.0.0.1:"))
                return
        except zmq.ZMQError as error:
            if side is Side.BIND:
                raise SetupError(f"cannot bind {endpoint}: {error.strerror}") from None
            self._bind_again_at = time.monotonic() + _BIND_AGAIN_S
        _connect(self._socket, endpoint)

    def _listen(self, listening: bool) -> None:
        """Turn waking on each message on or off.

        While it is off, the host's rounds do the reading.
        """
        if listening and not self._listening:
            self._loop.add_reader(self._socket.fileno(), self._on_message)
        elif self._listening and not listening:
            self._loop.remove_reader(self._socket.fileno())
        self._listening = listening

    def _on_message(self) -> None:
        self._listen(False)
        self._host.read_soon(self._read)

    def _read(self) -> int:
        if self._socket.closed:
            return 0
        if self._monitor.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
            self._read_monitor()
        batches, backlog = self._read_events()
        # The descriptor signals again only after a read that found the socket empty.
        self._listen(batches < 2 and not backlog)
        if not self._listening:
            self._host.read_soon(self._read, backlog=backlog)
        nodes = self.ranks.nodes.values()
        if any(node.sequencer.repairing for node in nodes):
            self._replay_due.set()
        return batches

    def _read_events(self) -> tuple[int, bool]:
        """How many messages were read, and whether there may be more."""
        receive, batches = self._socket.recv, 0
        deadline = time.monotonic() + _READ_S
        while self.heard_at < deadline:
            try:
                frame = receive(_NOW, copy=False)
            except zmq.Again:
                return batches, False
            frames = [frame.bytes]
            while frame.more:
                frame = receive(_NOW, copy=False)
                frames.append(frame.bytes)
            self.ranks.receive(frames)
            self.heard_at, batches = time.monotonic(), batches + 1
        return batches, True

    def _read_monitor(self) -> None:
        broke = returned = False
        while self._monitor.poll(0):
            report = parse_monitor_message(self._monitor.recv_multipart())
            if report["event"] & _OPENED:
                self._newest_connection = report["value"]
            elif report["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._connections.add(self._newest_connection)
                self.has_connected = returned = True
                for node in self.ranks.nodes.values():
                    node.set_health(node.down_reason, unheard_reason="")
                self._replay_due.set()
            elif report["value"] in self._connections:
                self._connections.remove(report["value"])
                broke, returned = True, False
        if broke:
            # If no publisher has reconnected, every queued message predates the disconnection.
            while not returned and self._read_events()[1]:
                pass
            self.disconnections += 1
            self.ranks.disconnected()

    async def _replay_forever(self, endpoint: str) -> None:
        while True:
            self._replay_due.clear()
            idle = time.monotonic() - self.heard_at > _POLL_S / 2
            for node in list(self.ranks.nodes.values()):
                if idle or node.sequencer.repairing:
                    await self._replay(endpoint, node)
            self.caught_up.set()
            if any(node.sequencer.repairing for node in self.ranks.nodes.values()):
                await asyncio.sleep(_PAUSE_S)
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_S):
                    await self._replay_due.wait()

    async def _replay(self, endpoint: str, node: AgentNode) -> None:
        if self._dealer is None:
            self._dealer = self._context.socket(zmq.DEALER)
            self._dealer.linger, self._dealer.ipv6 = 0, "[" in endpoint
            _connect(self._dealer, endpoint)
        dealer, replies, connected = self._dealer, 0, self.is_connected
        await dealer.send_multipart([b"", node.replay_from().to_bytes(8, "big")])
        while await dealer.poll(int(REPLAY_TIMEOUT_S * 1000)) or await dealer.poll(0):
            frames, self._replay_is_untried = await dealer.recv_multipart(), False
            if frames[-2:] == [_END_OF_REPLAY, b""]:
                self.ranks.replay_ended(node)
                return
            if not self.ranks.replayed(node, frames):
                break
            replies += 1
            if replies % _BATCHES_AT_ONCE == 0:
                await asyncio.sleep(0)
        if self._replay_is_untried and connected and self.is_connected:
            self._replay_is_untried = False
            _log.warning("the engine's replay socket %s does not answer: check --replay", endpoint)
        node.replay_ended(whole=False)
        # Replies carry no request id, so late ones must not reach the next request.
        self._close_dealer()

    def _close_dealer(self) -> None:
        if self._dealer is not None:
            self._dealer.close()
            self._dealer = None


def nodes_of(subscribers: list[Subscriber]) -> list[AgentNode]:
    return [node for each in subscribers for node in each.ranks.nodes.values()]


def _connect(socket: zmq.Socket[bytes] | zmq.asyncio.Socket, endpoint: str) -> None:
    try:
        socket.connect(endpoint)
    except zmq.ZMQError as error:
        hint = ": name the engine's host, or give --bind" if "*" in endpoint else ""
        raise SetupError(f"cannot connect to {endpoint} ({error.strerror}){hint}") from None
