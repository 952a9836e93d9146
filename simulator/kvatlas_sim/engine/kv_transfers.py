"""The protocol of a KV transfer from a prefill engine to a decode engine. No data moves.

A decode engine calls its prefill engine's HTTP port, in place of a side channel.
"""

import asyncio
import uuid

import aiohttp
from aiohttp import web

from kvatlas_sim.engine.completions import Completion, Json, RefusedError
from kvatlas_sim.engine.settings import EngineSettings

ROUTE = "/kv_transfer/{name}"
_REMOTE_FIELDS = ("remote_engine_id", "remote_request_id", "remote_host", "remote_port")


class KvTransfers:
    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        # For vLLM: the length of each prompt that waits to be fetched.
        self.pending_prompts: dict[str, int] = {}
        # For SGLang: the bootstrap rooms in which its two engines meet.
        self.rooms: dict[str, _Room] = {}
        self.received = 0

    async def before_prefill(self, completion: Completion, rank: int) -> bool:
        """Do the KV transfer, if any. Returns whether the prompt's KV came from another engine."""
        if self._settings.role == "both":
            return False
        if self._settings.dialect == "sglang":
            return await self._meet(completion, rank)
        given = completion.request.kv_transfer_params or {}
        if not (given.get("do_remote_prefill") and given.get("remote_block_ids")):
            return False
        if not all(name in given for name in _REMOTE_FIELDS):
            return False  # vLLM logs a warning, and computes the prompt itself
        where = given["remote_host"], given["remote_port"], given["remote_request_id"]
        return await self._fetch(completion, *where)

    def after_prefill(self, completion: Completion) -> Json:
        """What a prefill engine adds to its whole response."""
        given = completion.request.kv_transfer_params or {}
        if self._settings.role == "both" or not given.get("do_remote_decode"):
            return {}
        name = uuid.uuid4().hex
        self.pending_prompts[name] = len(completion.prompt)
        asyncio.get_running_loop().call_later(
            self._settings.kv_transfer_timeout_s, self.pending_prompts.pop, name, 0
        )
        where = (f"sim-{self._settings.port}", name, "127.0.0.1", self._settings.port)
        flags = {"do_remote_prefill": True, "do_remote_decode": False, "remote_block_ids": [[1]]}
        return {"kv_transfer_params": flags | dict(zip(_REMOTE_FIELDS, where, strict=True))}

    async def serve(self, http: web.Request) -> web.Response:
        """Tells a decode engine how long the prompt is, once."""
        name = http.match_info["name"]
        if self._settings.dialect != "sglang":
            return web.json_response(self.pending_prompts.pop(name, 0))
        room = self.rooms.setdefault(name, _Room())
        try:
            room.joined.set()
            return web.json_response(await room.length)
        finally:
            self.rooms.pop(name, None)

    async def _meet(self, completion: Completion, rank: int) -> bool:
        request = completion.request
        if request.bootstrap_room is None:
            raise RefusedError("Disaggregated request received without bootstrap room id.")
        name = str(request.bootstrap_room)
        if self._settings.role == "decode":
            port = request.bootstrap_port or 8998
            return await self._fetch(completion, request.bootstrap_host or "", port, name)
        expected = request.disagg_prefill_dp_rank
        if expected is None:
            expected = request.bootstrap_room % self._settings.ranks
        if rank != expected:
            raise RefusedError("The decode engine looks for this room at another rank.", 500)
        room = self.rooms.setdefault(name, _Room())
        try:
            await asyncio.wait_for(room.joined.wait(), self._settings.kv_transfer_timeout_s)
        except TimeoutError:
            raise RefusedError("No decode engine joined the room.", 500) from None
        finally:
            self.rooms.pop(name, None)
        if not room.length.done():
            room.length.set_result(len(completion.prompt))
        return False

    async def _fetch(self, completion: Completion, host: str, port: int, name: str) -> bool:
        if host != "127.0.0.1":
            raise RefusedError("The KV transfer failed: simulated engines are on 127.0.0.1.", 500)
        timeout = aiohttp.ClientTimeout(self._settings.kv_transfer_timeout_s)
        url = f"http://{host}:{port}{ROUTE.format(name=name)}"
        try:
            async with aiohttp.request("POST", url, timeout=timeout) as response:
                length = await response.json()
        except (aiohttp.ClientError, TimeoutError):
            length = 0
        if length != len(completion.prompt):
            raise RefusedError("The KV transfer failed.", 500)
        self.received += 1
        return True


class _Room:
    def __init__(self) -> None:
        self.joined = asyncio.Event()
        self.length: asyncio.Future[int] = asyncio.Future()
