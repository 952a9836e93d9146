"""A pipeline with a stand-in for the client, which notes what it is asked and told."""

import contextlib
import json

from kvatlas import Placement
from kvatlas.node_list import NodeList
from kvatlas.transport.parts import digest_parts
from kvatlas_gateway.metrics import GatewayMetrics
from kvatlas_proto.v1.router_pb2 import NodeListUpdate, PlaceRequest, PlaceResponse
from kvatlas_routing.apis import APIS
from kvatlas_routing.bodies import check_body
from kvatlas_routing.engine_client import EngineClient
from kvatlas_routing.exchange import Handling
from kvatlas_routing.pipeline import Pipeline, PipelineSettings
from kvatlas_routing.request import Caller
from tests.gateway.rig import user

BODY = {"model": "m", "prompt": list(range(40)), "messages": user("hi"), "input": "hi"}


def read_body(path, content, tenant):
    body = APIS[path].decode(content, "application/json")
    check_body(body, APIS[path].required, tenant)
    return body


def listing(*nodes):
    node_list = NodeList()
    node_list.hear("server", NodeListUpdate(changed=nodes), first=True)
    return node_list


class Rig:
    """Its nodes have no address, so none is asked for tokens."""

    def __init__(self):
        self.engine, self.refusal, self.reports = "vllm", None, []
        self.other_engines = []

    def watch_nodes(self):
        status = {"model": "m", "serving": True, "adapters": ["sql"], "state": "NODE_STATE_READY"}
        kinds = enumerate([self.engine, *self.other_engines])
        return listing(*(status | {"node": f"{k}{n}", "engine": {"kind": k}} for n, k in kinds))

    def digest_parts(self, *parts, first_message, salt):
        return digest_parts(0, *parts, first_message)

    async def place(self, model, tokens, **options):
        self.options = options
        if self.refusal:
            raise self.refusal
        first = {"node": "a", "engine_kind": self.engine, "retention": 7, "local_rank": 1}
        second = {"node": "b", "engine_kind": "sglang", "retention": 8, "served_names": ["n"]}
        response = PlaceResponse(target=first, fallbacks=[second])
        return Placement(PlaceRequest(model=model), response, self.reports.append)

    async def exchange(
        self, path="/v1/completions", caller=None, handling=None, headers=(), **fields
    ):
        engines = EngineClient(None, dict, 60)
        self.pipeline = pipeline = Pipeline(PipelineSettings(), self, engines, GatewayMetrics())
        content = json.dumps(BODY | fields).encode()
        request = await pipeline.parse(caller or Caller(), path, dict(headers), content)
        return await pipeline.place(
            request, await pipeline.tokenize(request), handling or Handling()
        )

    @contextlib.asynccontextmanager
    async def reported(self, *arguments, **fields):
        exchange = await self.exchange(*arguments, **fields)
        try:
            yield exchange
        finally:
            self.pipeline.report(exchange)
