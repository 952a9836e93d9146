import asyncio

from kvatlas import Credentials
from kvatlas_proto.v1.registry_pb2 import View
from kvatlas_server.cluster.servers import Servers
from kvatlas_server.registry.views import Views
from tests.support.processes import free_address, wait_until


async def test_member_that_stays_unreachable_is_warned_of_once(caplog):
    views, other = Views(), free_address()
    servers = Servers("this:1", Credentials(), views)
    views.adopt(View(registry={"id": 1}, members=[{"address": other}]))
    await asyncio.to_thread(wait_until, lambda: servers.links[other].error)
    warnings = []
    for now in (0, 6, 11, 60):
        servers.warn_unreachable(now)
        warnings.append(caplog.text.count(f"cannot reach member {other}; check its --advertise"))
    await servers.close()
    assert warnings == [0, 0, 1, 1]
