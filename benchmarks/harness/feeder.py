"""A stand-in for an agent, which gives a server any number of nodes with any keys, cheaply.

with Feeder(server.address, "model") as feeder:
    feeder.add("n0", random.randbytes(30_000 * 8), endpoint="http://n0")
    feeder.change("n0", added=keys)
    feeder.settle()
"""

import queue
import random
import threading
import time
from dataclasses import dataclass

import grpc

from kvatlas import Credentials
from kvatlas.transport.channels import open_channel
from kvatlas.transport.protocol import PROTOCOL_HEADER
from kvatlas_core.keys import KEY_BYTES, fold
from kvatlas_proto.v1.uplink_pb2 import NodeInfo, NodeUpdate, SyncRequest
from kvatlas_proto.v1.uplink_pb2_grpc import UplinkStub

CHUNK_KEYS = 16_384  # these two are as in the agent
_REQUEST_CHUNKS = 3
_HEARTBEAT_S = 1.0
_SETTLE_S = 120


@dataclass
class _Node:
    info: NodeInfo
    digest: int
    sequence: int = 1  # 0 for a node without keys


class Feeder:
    """One uplink stream to one server. Keys are packed, and on the GPU. It does not reconnect."""

    def __init__(self, address, model):
        self._model = model
        self._agent_id = random.getrandbits(64)
        self._nodes = {}
        self._lock = threading.Lock()
        self._outbox = queue.SimpleQueue()
        self._replies = queue.SimpleQueue()
        self._hellos = 0  # that are still to be answered
        self._closed = threading.Event()
        self._channel = open_channel(address, Credentials())
        responses = UplinkStub(self._channel).Sync(
            iter(self._outbox.get, None), metadata=[PROTOCOL_HEADER]
        )
        threading.Thread(target=self._read, args=[responses], daemon=True).start()
        threading.Thread(target=self._beat, daemon=True).start()

    def add(self, node, keys=b"", **info):
        """Send a node's distinct keys as a snapshot. `info` fills its NodeInfo."""
        described = NodeInfo(**{"groups": [{"stride": 1}]} | info)
        size = CHUNK_KEYS * KEY_BYTES
        with self._lock:
            known = node in self._nodes
            self._nodes[node] = _Node(described, fold(keys))
            if not known:
                self._hello(node)
            updates = []
            for start in range(0, len(keys) or 1, size):
                chunk = {"sequence": 1, "changes": [{"added": keys[start : start + size]}]}
                chunk |= {"first": start == 0}
                chunk |= {"last": True, "info": described} if start + size >= len(keys) else {}
                updates.append(NodeUpdate(node=node, epoch=1, snapshot=chunk))
            for start in range(0, len(updates), _REQUEST_CHUNKS):
                self._outbox.put(SyncRequest(updates=updates[start : start + _REQUEST_CHUNKS]))

    def add_without_keys(self, node):
        """Introduce a node to its pool's home, whose keys other members hold."""
        with self._lock:
            self._nodes[node] = _Node(NodeInfo(groups=[{"stride": 1}]), digest=0, sequence=0)
            self._hello(node)

    def change(self, node, added=b"", removed=b""):
        """Send one delta. The node must lack what is added, and have what is removed."""
        with self._lock:
            state = self._nodes[node]
            state.sequence += 1
            state.digest ^= fold(added) ^ fold(removed)
            changes = [{"added": added, "removed": removed}]
            self._send(node, delta={"sequence": state.sequence, "changes": changes})

    def drop(self, node):
        with self._lock:
            del self._nodes[node]
            self._send(node, goodbye={})

    def settle(self):
        """Wait until the server has applied all that was sent. It says so in answer to a Hello."""
        with self._lock:
            sent = {node: state.sequence for node, state in self._nodes.items()}
            for node in sent:
                self._hello(node)
        held = {}
        while self._hellos:
            reply = self._replies.get(timeout=_SETTLE_S)
            if isinstance(reply, Exception):
                raise reply
            assert reply.HasField("resume"), reply
            held[reply.node] = reply.resume.sequence
            self._hellos -= 1
        assert sent.items() <= held.items(), "the server lacks some updates"

    def close(self):
        self._closed.set()
        self._outbox.put(None)
        self._channel.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _hello(self, node):
        state = self._nodes[node]
        hello = {"model": self._model, "agent_id": self._agent_id, "info": state.info}
        self._hellos += 1
        self._send(
            node, hello=hello | {"sequence": state.sequence, "without_keys": not state.sequence}
        )

    def _send(self, node, **update):
        self._outbox.put(SyncRequest(updates=[NodeUpdate(node=node, epoch=1, **update)]))

    def _beat(self):
        while not self._closed.wait(_HEARTBEAT_S - time.monotonic() % _HEARTBEAT_S):
            request = SyncRequest()
            with self._lock:
                for node, state in self._nodes.items():
                    heartbeat = {"sequence": state.sequence, "digest": state.digest}
                    request.updates.add(node=node, epoch=1, heartbeat=heartbeat)
                self._outbox.put(request)

    def _read(self, responses):
        try:
            for response in responses:
                for reply in response.replies:
                    if not reply.HasField("dispute"):
                        self._replies.put(reply)
        except grpc.RpcError as error:
            self._replies.put(error)
