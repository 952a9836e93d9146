"""A pool's other names lead to its home, whichever servers have met them before."""

from functools import partial
from itertools import count

import pytest
from grpc import RpcError, insecure_channel

from kvatlas_proto.v1.router_pb2 import OverlapRequest, PlaceRequest, ReportRequest, RouteRequest
from kvatlas_proto.v1.router_pb2_grpc import RouterStub
from tests.support.cluster import Cluster, call, holdings
from tests.support.processes import wait_until
from tests.support.scripted import ScriptedPool

PROMPT = {"tokens": range(64)}


def bookings(server):
    return sum(holding.status.bookings for holding in holdings(server).nodes)


def report_in_a_call(processes, server, reports):
    call(server, RouterStub, "Report", ReportRequest(reports=reports))


def report_on_a_stream(processes, server, reports):
    channel = processes.closing(insecure_channel(server.address))
    request = RouteRequest(reports=reports, queries=[{"id": 1}])
    responses = RouterStub(channel).Route(iter([request]), timeout=60)
    assert any(response.answers for response in responses)


@pytest.mark.parametrize("report", [report_in_a_call, report_on_a_stream])
def test_a_name_that_only_the_standby_has_met_is_booked_at_the_primary(processes, report):
    cluster = Cluster(processes)
    primary, standby, other = cluster.order_for("m")
    aliases = (f"m-{number}" for number in count())
    alias = next(name for name in aliases if cluster.order_for(name)[0] is standby)
    pool = ScriptedPool(processes, ",".join(cluster.addresses))
    pool.attach(a=pool.engine("m", alias))
    cluster.wait_for_homes("m")
    overlap = OverlapRequest(model=alias, prompt=PROMPT)
    wait_until(partial(call, standby, RouterStub, "Overlap", overlap), retry_on=RpcError)

    place = PlaceRequest(model=alias, prompt=PROMPT, lease_ms=600_000)
    placed = wait_until(partial(call, primary, RouterStub, "Place", place), retry_on=RpcError)
    assert (bookings(primary), bookings(standby)) == (1, 0)

    finish = {"model": alias, "booking_id": placed.booking_id, "finish": {}}
    report(processes, other, [finish | {"model": "unknown"}, finish])
    wait_until(lambda: not bookings(primary))
