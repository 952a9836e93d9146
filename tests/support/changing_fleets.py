"""Constant load through a gateway, and the changes that it must survive whatever the source."""

import itertools
import threading
import time
from collections import Counter

import openai

from kvatlas import KvatlasError
from tests.gateway.rig import new_text
from tests.support.processes import wait_until

REPLY_TOKENS = 30
ENGINE = {"decode_s_per_token": 0.01, "reply_tokens": REPLY_TOKENS}


class ConstantLoad:
    """Callers that ask without a pause, half of them for streams. Use it in `with`."""

    def __init__(self, caller, key="unused", callers=6):
        self.served, self.failures = Counter(), []
        self._caller, self._key, self._done = caller, key, threading.Event()
        self._threads = [
            threading.Thread(target=self._ask, args=[n % 2 == 0], daemon=True)
            for n in range(callers)
        ]
        for thread in self._threads:
            thread.start()

    def wait_until_served_by(self, nodes):
        before = self.served.copy()
        wait_until(lambda: self.failures or set(nodes) <= (self.served - before).keys(), 60)
        assert not self.failures

    def _ask(self, stream):
        while not self._done.is_set():
            try:
                headers, reply = self._caller.chat(new_text(), self._key, stream=stream)
                pieces = (
                    (c.choices[0].delta for c in reply) if stream else [reply.choices[0].message]
                )
                text = "".join(piece.content for piece in pieces)
                if len(text.split()) != REPLY_TOKENS:
                    self.failures.append(text)
                self.served[headers["x-kvatlas-node"]] += 1
            except openai.OpenAIError as error:
                self.failures.append(error)
                time.sleep(0.1)

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        self._done.set()
        for thread in self._threads:
            thread.join(70)
        print(f"{self.served.total()} requests on {len(self.served)} nodes")
        assert error or not self.failures, self.failures


def ready_nodes(client):
    return {node.node for node in client.nodes("sim") if node.state == "ready"}


def settle(client, load, count):
    """Wait until the pool is exactly `count` ready nodes, each of which has served."""

    def is_settled():
        assert not load.failures
        return len(client.nodes("sim")) == len(ready_nodes(client)) == count

    wait_until(lambda: is_settled() or time.sleep(0.1), 90, KvatlasError)
    load.wait_until_served_by(nodes := ready_nodes(client))
    return nodes


def scale_and_roll(engines, client, load):
    """From 2 engines to 8, to 0 and to 2, and then a rolling update."""
    for count in (2, 8, 0, 2):
        engines.scale(count)
        old = settle(client, load, count)
    engines.roll()
    wait_until(lambda: not old & {node.node for node in client.nodes("sim")}, 90)
    settle(client, load, 2)


def restart_each(agents, client, load):
    """While one agent is down, the other reports every engine with all its keys."""
    for agent, end in zip(agents, itertools.cycle(["kill", "stop"]), strict=False):
        nodes = settle(client, load, 2)
        getattr(agent, end)()
        until = time.monotonic() + 6  # longer than it takes to notice a silent agent
        while time.monotonic() < until:
            assert {node.node for node in client.nodes("sim") if node.state != "silent"} == nodes
            load.wait_until_served_by(nodes)
        assert settle(client, load, 2) == nodes
        connections = agent.log.count("connected to the server")
        agent.start()
        wait_until(lambda: agent.log.count("connected to the server") > connections)  # noqa: B023
        wait_until(lambda: all(agent.log.count(f"node {node} of") > 1 for node in nodes))  # noqa: B023
    settle(client, load, 2)
