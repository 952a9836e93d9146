"""The server's end of the uplink. No I/O and no clock: updates go in, replies are drained."""

import logging
from collections.abc import Callable
from typing import Final

from grpc import StatusCode

from kvatlas import KvatlasError, LimitError
from kvatlas_proto.v1.registry_pb2 import View
from kvatlas_proto.v1.uplink_pb2 import NodeReply, NodeUpdate
from kvatlas_server.config import Limits
from kvatlas_server.convert import read_info, required_name
from kvatlas_server.pools.directory import Pools
from kvatlas_server.pools.replica import Replica
from kvatlas_server.pools.rules import is_removed, rules_of

SILENT_AFTER_S: Final = 4.0
# An idle node's repeated heartbeat is still applied this often, to check its digest and age its
# speed.
_RECHECK_S: Final = 15.0

log = logging.getLogger(__name__)


class AgentStream:
    """One agent's stream."""

    def __init__(self, name: str, send: Callable[[NodeReply], None]) -> None:
        self.name = name
        self.send = send
        self.replicas: dict[str, Replica] = {}


class _RefusalError(Exception):
    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class Uplink:
    def __init__(self, pools: Pools, view: View, limits: Limits) -> None:
        self._pools = pools
        self._view = view
        self._limits = limits
        self._streams: dict[Replica, AgentStream | None] = {}

    def receive(self, stream: AgentStream, update: NodeUpdate, now: float) -> None:
        """Apply one update. A bad update drops its own node, and does not affect the others."""
        try:
            self._receive(stream, update, now)
        except (_RefusalError, KvatlasError, ValueError) as error:
            code = getattr(error, "code", StatusCode.INVALID_ARGUMENT)
            if replica := stream.replicas.get(update.node):
                self._forget(replica)  # the update may have been applied in part
            # The agent of a discovered engine keeps asking, and logs the refusal itself.
            self._refuse(
                stream, update.node, update.epoch, code, str(error), update.hello.discovered
            )

    def skip_repeat(self, stream: AgentStream, update: NodeUpdate, now: float) -> bool:
        """True for a heartbeat that would change nothing, which then needs no `receive`."""
        replica = stream.replicas.get(update.node)
        if not replica or replica.silent or now > replica.repeats_until:
            return False
        if replica.node.load.is_quiet and update.SerializeToString() == replica.last_beat:
            replica.heard_at = now
            return True
        return False

    def disconnect(self, stream: AgentStream) -> None:
        """Detach a stream's nodes but keep their keys, so that the agent can resume."""
        for replica in list(stream.replicas.values()):
            self._detach(replica)

    def apply_view(self, view: View) -> None:
        changed = view.registry != self._view.registry
        self._view = view
        for pool in list(self._pools.values()) if changed else ():
            pool.apply_view(view)
            for replica in list(pool.replicas.values()):
                if is_removed(pool.rules, replica.node.id, replica.epoch):
                    self._expel(replica, StatusCode.FAILED_PRECONDITION, _removed(replica.node.id))

    def notice_silence(self, now: float, after_s: float = SILENT_AFTER_S) -> None:
        for replica in list(self._streams):
            quiet_s = now - replica.heard_at
            if quiet_s >= self._limits.forget_after_s:
                self._expel(replica, StatusCode.ABORTED, f"no heartbeat for {quiet_s:.0f} s")
            elif quiet_s >= after_s and not replica.silent:
                log.warning("the agent of node %s has gone silent", replica.node.id)
                replica.silent = True
                self._pools[replica.model].refresh(replica)

    def limit_memory(self) -> None:
        """If the index is over its memory limit, drop the node with the most keys."""
        if self._streams and self._pools.index_bytes > self._limits.index_bytes:
            largest = max(self._streams, key=self._key_count)
            message = f"the index is past its {self._limits.index_bytes >> 20:,} MiB limit"
            self._expel(largest, StatusCode.RESOURCE_EXHAUSTED, f"{message} (--max-index-mib)")

    def _receive(self, stream: AgentStream, update: NodeUpdate, now: float) -> None:
        kind = update.WhichOneof("update")
        if kind == "hello":
            return self._hello(stream, update, now)
        replica = stream.replicas.get(update.node)
        if not replica or replica.epoch != update.epoch:
            return None  # sent before the agent heard of a refusal, or before its last Hello
        resume, replica.repeats_until = None, 0.0
        if kind == "delta":
            resume = replica.apply_delta(update.delta, now)
        elif kind == "snapshot":
            replica.apply_chunk(update.snapshot)
        elif kind == "heartbeat":
            quiet = replica.node.load.is_quiet
            resume = replica.apply_heartbeat(update.heartbeat, now)
            if replica.node.health.stopping:
                replica.tell(draining={"bookings": replica.node.load.bookings})
            elif quiet and not resume:
                replica.last_beat = update.SerializeToString()
                replica.repeats_until = now + _RECHECK_S
        elif kind == "goodbye":
            return self._forget(replica)
        if kind != "heartbeat" and self._key_count(replica) > self._limits.keys_per_node:
            raise LimitError(f"a node may claim at most {self._limits.keys_per_node:,} keys")
        if resume:
            stream.send(NodeReply(node=update.node, epoch=update.epoch, resume=resume))
        return None

    def _hello(self, stream: AgentStream, update: NodeUpdate, now: float) -> None:
        hello, node_id = update.hello, required_name(update.node, "the node id")
        model = required_name(hello.model, "the model")
        read_info(hello.info, 0)
        earlier = stream.replicas.get(node_id)
        if earlier and earlier.model != model:
            self._forget(earlier)
        if is_removed(rules_of(self._view.registry, model), node_id, update.epoch):
            raise _RefusalError(StatusCode.FAILED_PRECONDITION, _removed(node_id))
        self._settle_twins(update)
        pool = self._pools.get(model)
        replica = pool.replicas.get(node_id) if pool else None
        if replica:
            self._take_over(replica, stream, update)
        else:
            replica = self._register(stream, update)
        stream.replicas[node_id] = replica
        self._streams[replica], replica.send = stream, stream.send
        resume = replica.greet(hello, update.epoch, now)
        stream.send(NodeReply(node=node_id, epoch=update.epoch, resume=resume))

    def _settle_twins(self, update: NodeUpdate) -> None:
        """A source may list an engine that is already known under another id."""
        hello, pool = update.hello, self._pools.get(update.hello.model)
        for twin in list(pool.replicas.values()) if pool else ():
            if not (hello.discovered or twin.is_discovered) or twin.node.id == update.node:
                continue
            urls = {hello.info.endpoint, hello.address} & {twin.info.endpoint, twin.address}
            if not any(urls) or twin.info.dp_rank != hello.info.dp_rank:
                continue
            if hello.discovered and not (twin.silent or twin.down_reason):
                raise _RefusalError(StatusCode.ALREADY_EXISTS, _same_engine(twin.node.id))
            self._expel(twin, StatusCode.ALREADY_EXISTS, _same_engine(update.node))

    def _take_over(self, replica: Replica, stream: AgentStream, update: NodeUpdate) -> None:
        holder, node_id = self._streams[replica], replica.node.id
        same_agent = replica.agent_id == update.hello.agent_id
        if same_agent and update.epoch < replica.epoch:
            raise _RefusalError(StatusCode.FAILED_PRECONDITION, _superseded(node_id))
        if holder is None or holder is stream:
            return
        yields = replica.silent or (replica.is_discovered and not update.hello.discovered)
        if not same_agent and not yields:
            raise _RefusalError(
                StatusCode.ALREADY_EXISTS,
                f"another agent, at {holder.name}, already serves node {node_id!r} of "
                f"{replica.model!r}; give each node an id of its own with --node",
            )
        self._detach(replica)
        if not same_agent:
            cause = "it fell silent" if replica.silent else "the engine has an agent of its own"
            self._refuse(holder, node_id, replica.epoch, StatusCode.ABORTED, cause)
        elif replica.is_discovered and update.epoch > replica.epoch:
            refusal = {"code": StatusCode.FAILED_PRECONDITION.value[0]}  # a replica has taken over
            holder.send(NodeReply(node=node_id, epoch=replica.epoch, refusal=refusal))
        elif update.epoch > replica.epoch:
            code = StatusCode.FAILED_PRECONDITION
            self._refuse(holder, node_id, replica.epoch, code, _superseded(node_id))

    def _register(self, stream: AgentStream, update: NodeUpdate) -> Replica:
        limits, hello = self._limits, update.hello
        if len(stream.replicas) >= limits.nodes_per_agent:
            raise LimitError(f"an agent may serve at most {limits.nodes_per_agent:,} nodes")
        if len(self._streams) >= limits.nodes:
            self._make_room()
        log.info("node %s joined pool %s", update.node, hello.model)
        self._pools.joins += 1
        return self._pools.open(hello.model, self._view).join(update.node)

    def _key_count(self, replica: Replica) -> int:
        return self._pools[replica.model].fleet.key_count(replica.node)

    def _make_room(self) -> None:
        """Forget a node whose agent is disconnected, so that it cannot keep a live node out."""
        abandoned = next((replica for replica, stream in self._streams.items() if not stream), None)
        if not abandoned:
            raise LimitError(f"this server holds {self._limits.nodes:,} nodes (--max-nodes)")
        self._forget(abandoned)

    def _expel(self, replica: Replica, code: StatusCode, message: str) -> None:
        stream = self._streams[replica]
        self._forget(replica)
        if stream:
            self._refuse(stream, replica.node.id, replica.epoch, code, message)

    def _refuse(
        self,
        to: AgentStream,
        node_id: str,
        epoch: int,
        code: StatusCode,
        message: str,
        quietly: bool = False,
    ) -> None:
        if not quietly:
            log.warning("refused node %.200s from %s: %s", node_id, to.name, message)
        refusal = {"code": code.value[0], "message": message}
        to.send(NodeReply(node=node_id, epoch=epoch, refusal=refusal))

    def _detach(self, replica: Replica) -> None:
        if stream := self._streams[replica]:
            del stream.replicas[replica.node.id]
        self._streams[replica] = replica.send = None

    def _forget(self, replica: Replica) -> None:
        pool = self._pools[replica.model]
        self._detach(replica)
        del self._streams[replica]
        pool.leave(replica)
        log.info("node %s left pool %s", replica.node.id, pool.model)


def _removed(node_id: str) -> str:
    return f"node {node_id!r} was removed by an operator; restart its agent to add it again"


def _same_engine(node_id: str) -> str:
    return f"its engine is already known as node {node_id!r}"


def _superseded(node_id: str) -> str:
    return f"a later start of this agent serves node {node_id!r}; is its --data-dir a copy?"
