"""A rollout router for verl, which runs it as a Ray actor. docs/guides/verl.md is the guide."""

import logging
import subprocess
import sys
import tempfile
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from cachetools import LRUCache, TTLCache

from kvatlas import AsyncClient, KvatlasError, Placement, SetupError

_DEFAULTS: dict[str, Any] = {"server": "127.0.0.1:7400", "start_agents": True, "wait_s": 0}
_LEASE_S = 3600.0  # verl reports nothing until a generation is over
_STICKY_REQUESTS = 10_000
_WARN_EVERY_S = 60.0

log = logging.getLogger("kvatlas")


class KvatlasRouter:
    """The methods are verl's `RequestLoadBalancer`. A server's id is its engine's `HOST:PORT`."""

    def __init__(self, servers: dict[str, Any], config: dict[str, Any]) -> None:
        if unknown := config.keys() - {"router_class", *_DEFAULTS}:
            raise SetupError(f"the router has no setting {min(unknown)!r}, only {list(_DEFAULTS)}")
        self._config = _DEFAULTS | config
        self._atlas = AsyncClient(self._config["server"])
        self._node_list = self._atlas.watch_nodes()
        self._sticky: LRUCache[str, str] = LRUCache(_STICKY_REQUESTS)  # each session's last server
        self._just_warned: TTLCache[str, bool] = TTLCache(16, _WARN_EVERY_S)
        self._handles: dict[str, Any] = {}
        self._agents: dict[str, subprocess.Popen[bytes]] = {}
        self._stores = tempfile.TemporaryDirectory(prefix="kvatlas-agents-")
        # By server and request. None stands for a request that kvatlas did not place.
        self._running: dict[str, dict[str | None, deque[Placement | None]]] = {}
        self._round = 0
        self.add_servers(servers)

    def require_acquire_fields(self) -> list[str]:
        return ["prompt_ids"]

    def require_release_fields(self) -> list[str]:
        return ["request_id"]

    async def acquire_server(
        self, request_id: str, prompt_ids: Sequence[int] = ()
    ) -> tuple[str, Any]:
        session = f"{self._round}:{request_id}"
        server_id, placement = await self._place(session, prompt_ids)
        if server_id not in self._handles:  # it may have been removed while we asked
            if placement:
                placement.cancel()
            if not self._handles:
                raise RuntimeError("No available servers in load balancer")  # verl reads this
            server_id, placement = self._choose_as_verl_does(session), None
        self._sticky[session] = server_id
        self._running[server_id][request_id].append(placement)
        return server_id, self._handles[server_id]

    def release_server(self, server_id: str, request_id: str | None = None) -> None:
        requests = self._running.get(server_id, {})
        if placements := requests.get(request_id):
            if placement := placements.popleft():
                placement.finish()
            if not placements:
                del requests[request_id]

    def add_servers(self, servers: dict[str, Any]) -> None:
        self._handles |= servers
        for server_id in servers:
            self._running.setdefault(server_id, defaultdict(deque))
            if self._config["start_agents"] and server_id not in self._agents:
                self._agents[server_id] = self._start_agent(server_id)

    def remove_servers(self, server_ids: list[str]) -> None:
        """Their agents stay, since verl takes a server out while it sleeps."""
        for server_id in server_ids:
            self._handles.pop(server_id, None)
            for placements in self._running.pop(server_id, {}).values():
                for placement in filter(None, placements):
                    placement.cancel()

    def get_all_servers(self) -> list[str]:
        return list(self._handles)

    def get_total_inflight(self) -> int:
        return sum(self._loads().values())

    def get_status(self) -> dict[str, Any]:
        loads = self._loads()
        return {
            "servers": loads,
            "total_inflight": sum(loads.values()),
            "active_servers": len(loads),
        }

    def clear_sticky_cache(self) -> dict[str, Any]:
        """Requests start new sessions. Cached prefixes still count."""
        self._round += 1
        cleared = len(self._sticky)
        self._sticky.clear()
        return {"cleared_entries": cleared, "server_loads": self._loads()}

    def _loads(self) -> dict[str, int]:
        return {name: sum(map(len, running.values())) for name, running in self._running.items()}

    def _choose_as_verl_does(self, session: str) -> str:
        """A rollout stays on its server, and a new one takes the least loaded."""
        if (last := self._sticky.get(session)) in self._handles:
            return str(last)
        loads = self._loads()
        return min(loads, key=loads.__getitem__)

    def _warn(self, problem: str) -> None:
        if problem not in self._just_warned:
            self._just_warned[problem] = True
            log.warning("choosing rollout servers by load alone: %s", problem)

    def _why_unlisted(self) -> str:
        if ended := [name for name, agent in self._agents.items() if agent.poll() is not None]:
            return f"the agent of {ended[0]} has exited, and its own message says what to set"
        return self._node_list.why_unheard() or "kvatlas has yet to hear the agents of most"

    async def _place(self, session: str, tokens: Sequence[int]) -> tuple[str, Placement | None]:
        await self._node_list.wait_for_first()
        nodes = [(node, name) for name in self._handles for node in self._node_list.at(name)]
        # Placing among the first few that are heard of would pile a whole batch on those.
        if not nodes or 2 * len({name for _, name in nodes}) <= len(self._handles):
            self._warn(self._why_unlisted())
            return "", None
        server_of = {node.node: name for node, name in nodes}
        try:
            placement = await self._atlas.place(
                nodes[0][0].model,
                tokens,
                session=session,
                nodes=server_of,
                lease_s=_LEASE_S,
                wait_s=self._config["wait_s"],
            )
        except KvatlasError as error:
            self._warn(str(error))
            return "", None
        return server_of[placement.node], placement

    def _start_agent(self, server_id: str) -> "subprocess.Popen[bytes]":
        """verl chooses its engines' ports as it starts them. Ray ends these with the actor."""
        flags = {
            "--server": self._config["server"],
            "--engine-url": f"http://{server_id}",
            "--data-dir": f"{self._stores.name}/{len(self._agents)}",
        }
        words = [f"{flag}={value}" for flag, value in flags.items()]
        # An engine may not tell where its events are. Its cache is then guessed from placements.
        words.append("--allow-no-events")
        return subprocess.Popen([sys.executable, "-m", "kvatlas_cli", "agent", *words])
