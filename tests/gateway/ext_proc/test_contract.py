"""The Inference Extension's contract and llm-d's headers, with the test as the gateway."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from kvatlas_gateway.ext_proc.contract import SERVICE
from kvatlas_proto.v1.admin_pb2 import ConfigurePoolRequest
from kvatlas_proto.v1.admin_pb2_grpc import AdminStub
from tests.gateway.ext_proc.rig import CHAT, Exchange, Picker, address_of, changed_headers, exchange
from tests.gateway.rig import bookings, new_text, user
from tests.support.cluster import call
from tests.support.processes import Processes, run_kvatlas, wait_until
from tests.support.status import status_of

KEYS = {"ann": "ann-0123456789abcdef", "bob": "bob-0123456789abcdef"}
AUTHORITY = trustme.CA()
TLS = grpc.ssl_channel_credentials(AUTHORITY.cert_pem.bytes())


def chat(model="sim", **fields):
    return {"model": model, "messages": user(new_text())} | fields


@pytest.fixture(scope="module")
def pickers(fleet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pickers")
    (folder / "keys").write_text("".join(f"{name} {key}\n" for name, key in KEYS.items()))
    (folder / "engine").write_text("the-engines-key")
    AUTHORITY.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "pem")
    flags = {
        "plain": [
            *("--max-wait-s", 0.2, "--max-body-mib", 1),
            *("--engine-api-key-file", folder / "engine"),
        ],
        "llm-d": [
            *("--fallback-list", "--rank-ports", "--trust-fairness-id"),
            *("--objective", "urgent=-1", "--objective", "batch=5"),
        ],
        "guarded": [
            *("--api-keys-file", folder / "keys", "--model", "sim"),
            *("--listen-cert", folder / "pem", "--listen-key", folder / "pem"),
        ],
    }
    with Processes(folder) as processes:
        fleet.start_engine(model="ranked", ranks=2)
        for role in ("prefill", "decode"):
            fleet.start_engine(agent_flags=["--role", role], role=role, model="split")
        fleet.settle()
        started = {name: Picker(processes, fleet, *own) for name, own in flags.items()}
        yield {name: picker.wait() for name, picker in started.items()}
        assert not processes.tracebacks()


@pytest.fixture
def picker(pickers, fleet):
    yield pickers["plain"]
    wait_until(lambda: bookings(fleet) == 0)


@pytest.fixture
def full_pool(fleet):
    """The pool holds requests, since each node has much to prefill. Gives those placements."""

    def admit(mode):
        request = ConfigurePoolRequest(model="sim", settings={"admission": mode})
        call(fleet.server, AdminStub, "ConfigurePool", request)

    nodes = [status.node for status in fleet.client.nodes("sim")]
    placements = [
        fleet.client.place("sim", range(first, first + 30_000), nodes=[node])
        for node in nodes
        for first in range(3)
    ]
    admit("fair")
    yield placements
    for placement in placements:
        placement.cancel()
    admit("off")


def held(fleet):
    return sum(pool.queue.held for pool in status_of(fleet.server).pools)


def test_a_subset_restricts_the_choice_in_each_of_its_forms(fleet, picker):
    first, second = map(address_of, fleet.engines[:2])
    for wanted in (first, second):
        for subset in ([wanted], f"192.0.2.1:80, {wanted}"):
            assert exchange(picker, chat(), subset=subset).endpoints == [wanted]
            assert exchange(picker, b"{", subset=subset).endpoints == [wanted]
    assert exchange(picker, chat(), subset=["127.0.0.1"]).endpoints in ([first], [second])
    for subset in ([], "", ["192.0.2.1"], ["127.0.0.1:1"]):
        assert exchange(picker, chat(), subset=subset).status == 503
        assert exchange(picker, b"{", subset=subset).status == 503


def test_the_booking_follows_the_endpoint_that_served(fleet, picker, pickers):
    def booked():
        return [s.endpoint.removeprefix("http://") for s in fleet.client.nodes() if s.bookings]

    with Exchange(pickers["llm-d"], chat()) as request:
        first, second = request.endpoints
        assert booked() == [first]
        node = request.respond(served=second)["x-kvatlas-node"]
        assert address_of(fleet.engine_of(node)) == second
        wait_until(lambda: booked() == [second])
    with Exchange(picker, chat()) as request:
        assert request.respond(served="192.0.2.1:8000").keys() == {"x-request-id"}
        wait_until(lambda: not booked())


def test_whatever_an_engine_sends_goes_back_unchanged(picker):
    deep = b'data: {"usage": ' + b"[" * 100_000 + b"\n\n"
    with Exchange(picker, chat(stream=True)) as request:
        assert "stream_options" not in json.loads(request.content)
        request.respond()
        for chunk in (
            b"data: {}\r\n\r\n",
            b"\xff\x00",
            b"",
            b"\n\n",
            deep,
            b'data: {"error": 1}\n\n',
        ):
            assert request.relay(chunk) == chunk
        assert request.relay(b"more", end=True) == b"more"


def test_a_full_pool_sheds_with_429_and_a_caller_who_leaves_is_not_held(
    fleet, picker, pickers, full_pool
):
    refusal = exchange(picker, chat()).refusal
    assert refusal.status.code == 429 and int(changed_headers(refusal.headers)["retry-after"]) >= 1

    class Leaving(Exchange):
        def _hear(self, _):
            wait_until(lambda: held(fleet) == 1)

    with Leaving(pickers["llm-d"], chat()):
        pass
    wait_until(lambda: held(fleet) == 0)


def test_objectives_and_fairness_ids_order_the_queue(fleet, pickers, full_pool):
    order, node = [], full_pool[0].endpoint.removeprefix("http://")
    long = " ".join(["word"] * 29_000)

    def send(name, objective):
        headers = {"x-llm-d-inference-objective": objective}
        headers["x-gateway-inference-fairness-id"] = name
        body = chat(messages=user(new_text(1) + long))
        with Exchange(pickers["llm-d"], body, headers, subset=[node]):
            order.append(name)

    arrivals = [("late", "batch"), ("busy", ""), ("busy", ""), ("quiet", ""), ("first", "urgent")]
    with ThreadPoolExecutor(len(arrivals)) as threads:
        for count, arrival in enumerate(arrivals, 1):
            threads.submit(send, *arrival)
            wait_until(lambda count=count: held(fleet) == count)
        for placement in full_pool:
            placement.cancel()
    assert (order[0], set(order[1:3]), order[3:]) == ("first", {"busy", "quiet"}, ["busy", "late"])


def test_a_rank_is_named_by_a_header_or_by_its_port(fleet, picker, pickers):
    engine = fleet.engines[2]
    body = {"model": "ranked", "prompt": list(range(100))}
    engine.prefill(body["prompt"], rank=1)
    fleet.settle()
    options = {"route": "POST /v1/completions", "headers": {"x-data-parallel-rank": "0"}}
    by_header = exchange(picker, body, **options)
    assert by_header.endpoints == [address_of(engine)]
    assert by_header.headers["x-data-parallel-rank"] == "1"

    ports = [f"127.0.0.1:{engine.settings.port + rank}" for rank in (1, 0)]
    by_port = exchange(pickers["llm-d"], body, **options)
    assert by_port.endpoints == ports
    assert "x-data-parallel-rank" in set(by_port.removed) - set(by_port.headers)
    assert exchange(pickers["llm-d"], body, subset=ports[1:], **options).endpoints == ports[1:]


def test_a_split_pool_is_entered_at_a_decode_node_that_is_told_the_prefill_host(fleet, picker):
    prefill, decode = map(address_of, fleet.engines[3:])
    headers = {"x-prefiller-host-port": "192.0.2.1:80", "x-encoder-hosts-ports": "192.0.2.1:80"}
    request = exchange(picker, chat("split"), headers, subset=[decode])
    assert (request.endpoints, request.headers["x-prefiller-host-port"]) == ([decode], prefill)
    assert request.removed == ["x-encoder-hosts-ports"]


def test_the_engines_key_goes_only_to_the_routes_of_the_api(picker):
    assert exchange(picker, chat()).headers["authorization"] == "Bearer the-engines-key"
    garbled = exchange(picker, b"\xff" * 200_000)
    assert garbled.content == b"\xff" * 200_000 and "authorization" in garbled.headers
    assert "authorization" not in exchange(picker, b"", route="POST /reset_prefix_cache").headers
    assert exchange(picker, b" " * (2**20 + 1)).status == 413


def test_behind_api_keys_a_caller_is_only_the_owner_of_its_key(pickers):
    def send(name, body, route=f"POST {CHAT}", **headers):
        headers["x-api-key"] = KEYS.get(name, "unknown")
        return exchange(pickers["guarded"], body, headers, route=route, tls=TLS)

    def salt(request):
        return json.loads(request.content)["cache_salt"]

    anns, bobs = send("ann", chat()), salt(send("bob", chat()))
    assert salt(anns) != bobs and "x-api-key" in anns.removed
    assert salt(send("ann", chat(), **{"x-llm-d-inference-fairness-id": "bob"})) == salt(anns)
    assert salt(send("ann", chat(cache_salt=bobs))) != bobs
    assert send("eve", chat()).status == 401
    assert send("ann", b'{"model": "sim", "temperature": NaN}').status == 400
    assert send("ann", b"", "POST /reset_prefix_cache").status == 404
    assert send("ann", chat("ranked")).status == 404  # it is not among --model
    listed = json.loads(send("ann", b"", "GET /v1/models").refusal.body)["data"]
    assert [card["id"] for card in listed] == ["poet", "sim"]


def test_health_is_served_under_the_contracts_names(fleet, picker, processes):
    def states(address):
        with grpc.insecure_channel(address) as channel:
            check = HealthStub(channel).Check
            names = ("liveness", "readiness", SERVICE)
            return [check(HealthCheckRequest(service=name), 30).status for name in names]

    up, down = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING
    assert states(picker.address) == [up, up, up]
    idle = Picker(processes, fleet, "--model", "absent")
    assert wait_until(lambda: states(idle.address), 60, grpc.RpcError) == [up, down, down]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--listen 0.0.0.0:9002", "--insecure"),
        ("--listen-key key.pem", "--listen-cert"),
        ("--objective urgent", "NAME=PRIORITY"),
    ],
)
def test_bad_flags_are_refused_by_name(flags, complaint):
    ended = run_kvatlas("picker", *flags.split())
    assert ended.returncode == 1 and complaint in ended.stderr
