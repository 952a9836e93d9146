"""Tells Kubernetes what each pod's cache is worth, so that scaling down takes the coldest."""

import asyncio
import logging

import grpc

from kvatlas import Credentials, KvatlasError
from kvatlas.transport.channels import call_error, open_aio_channel
from kvatlas.transport.credentials import call_metadata
from kvatlas_agent.discovery.base import SourceError
from kvatlas_agent.discovery.kubernetes import KubernetesSource
from kvatlas_agent.discovery.roster import Roster
from kvatlas_agent.host import Host
from kvatlas_proto.v1.admin_pb2 import RankRequest
from kvatlas_proto.v1.admin_pb2_grpc import AdminStub

_EVERY_S = 30.0
_CALL_S = 10.0
_LEAST_CHANGE = 0.25  # each write reaches everyone who watches the pod, so small ones are skipped
_MOST_COST = 2**31 - 1

_log = logging.getLogger(__name__)


class PodCosts:
    """A pod's cost is the prefill tokens a second that only its cache saves."""

    def __init__(self, roster: Roster, host: Host, credentials: Credentials) -> None:
        self._roster, self._host, self._credentials = roster, host, credentials
        self._written: dict[str, int] = {}  # by the pod's uid

    async def run(self) -> None:
        complaint = ""
        while True:
            await asyncio.sleep(_EVERY_S)
            try:
                await self._update()
                complaint = ""
            except (KvatlasError, SourceError) as error:
                if str(error) != complaint:
                    complaint = str(error)
                    _log.warning("cannot set the pods' deletion costs: %s", error)

    async def _update(self) -> None:
        engines = [engine for engine in self._roster.engines.values() if engine.is_reporting]
        worth: dict[str, float] = {}
        for model in {node.spec.model for engine in engines for node in engine.nodes}:
            worth |= await self._worth_of_nodes(model)
        written = {e.found.identity: self._written.get(e.found.identity, -1) for e in engines}
        for source in self._roster.sources:
            if not isinstance(source, KubernetesSource):
                continue
            costs = {}
            for engine in set(self._roster.engines_of(source)) & set(engines):
                cost = min(round(sum(worth.get(node.name, 0) for node in engine.nodes)), _MOST_COST)
                before = written[engine.found.identity]
                if abs(cost - before) > _LEAST_CHANGE * before:
                    costs[engine.found.node] = written[engine.found.identity] = cost
            if costs:
                await source.set_deletion_costs(costs)
        self._written = written

    async def _worth_of_nodes(self, model: str) -> dict[str, float]:
        if not (address := next(iter(self._host.answering_servers()), None)):
            raise SourceError("no server answers")
        async with open_aio_channel(address, self._credentials) as channel:
            try:
                ranking = await AdminStub(channel).RankNodes(
                    RankRequest(model=model),
                    timeout=_CALL_S,
                    metadata=call_metadata(self._credentials),
                )
            except grpc.RpcError as failure:
                raise call_error(address, failure) from None
        return {node.node: node.lost_tokens_per_s for node in ranking.nodes}
