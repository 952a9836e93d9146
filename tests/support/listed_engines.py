"""Simulated engines that are started, listed and stopped as an operator's script would do it."""

import itertools

from tests.support.changing_fleets import ENGINE
from tests.support.engines import SimulatedEngine
from tests.support.processes import free_port, wait_until


def bound_events():
    """The engine binds, so that several agents can subscribe."""
    return {"events": f"tcp://*:{free_port()}", "replay": f"tcp://*:{free_port()}"}


class ListedEngines:
    """Each has an address of its own, on one port. `publish` is given those that are listed."""

    def __init__(self, publish, client):
        self.port, self.running = free_port(), []
        self._publish, self._client = publish, client
        self._hosts = (f"127.0.1.{number}" for number in itertools.count(1))

    def scale(self, count):
        while len(self.running) < count:
            settings = ENGINE | bound_events() | {"host": next(self._hosts), "port": self.port}
            self.running.append(SimulatedEngine(**settings))
        self._keep(self.running[:count])

    def roll(self):
        for old in list(self.running):
            self.scale(len(self.running) + 1)
            wait_until(lambda: self._state_of(self.running[-1]) == "ready")
            self._keep([engine for engine in self.running if engine is not old])

    def close(self):
        for engine in self.running:
            engine.stop()

    def _keep(self, kept):
        """The others stop at once, in the middle of their replies."""
        self._publish(kept)
        for engine in set(self.running) - set(kept):
            engine.stop()
        self.running = kept

    def _state_of(self, engine):
        return next((n.state for n in self._client.nodes("sim") if n.endpoint == engine.url), None)
