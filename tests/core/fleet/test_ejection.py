"""A node that fails or hangs is ejected and comes back; nothing else ejects one."""

import heapq
import random

import pytest

from kvatlas_core.fleet.bookings import Booking
from kvatlas_core.fleet.node import Role, State
from kvatlas_core.fleet.request import Request
from tests.core.rig import Rig, only

# What a router may report of a request: (seconds until then, what) in order.
SERVED = [(0.1, "first_token"), (2.0, "finish")]
FAULTS = {
    "blamed": [(0.01, "blame")],
    "an exception of unknown cause": [(0.01, "exception")],
    "broken off": [(0.1, "first_token"), (0.3, "blame")],
    "hung until the lease ends": [],
    "hung until the caller leaves": [(0.8, "cancel")],
    "hung until the router's timeout": [(30.0, "exception")],
}


class Traffic(Rig):
    """Seeded arrivals, whose fate a function of the node and the router decides.

    `metrics`, if given, says what a node's engine reports at each scrape.
    """

    def __init__(self, nodes=8, per_s=40, routers=("a", "b"), seed=1, stream=True, metrics=None):
        super().__init__(nodes)
        self.stream, self.metrics = stream, metrics
        self.rng, self.per_s, self.routers = random.Random(seed), per_s, routers
        self.tries, self._events, self._ticked_at = [], [], self.now
        self._system = self.text(512)

    def run(self, requests, fate, prompt=None):
        for _ in range(requests):
            self.wait(self.rng.expovariate(self.per_s))
            router = self.rng.choice(self.routers)
            self.send(prompt or self._system + self.text(256), fate, router)

    def send(self, keys, fate, router="a", **fields):
        node = self.book(keys, router=router, **{"stream": self.stream} | fields)
        self.tries.append(node)
        for after_s, report in fate(node, router):
            heapq.heappush(self._events, (self.now + after_s, self.booking_id, report, node))
        return node

    def wait(self, seconds):
        until = self.now + seconds
        while self._events and self._events[0][0] <= until:
            self.now, booking_id, report, node = heapq.heappop(self._events)
            self._report(booking_id, report, node)
        self.now = until
        if until - self._ticked_at >= 0.5:
            self._ticked_at = until
            for name in self.nodes if self.metrics else ():
                self.scrape(name, **self.metrics(self, name))
            self.pool.expire(until)
            self.pool.tick(until)

    @property
    def ejected(self):
        return {name for name, node in self.nodes.items() if node.health.ejected}

    def _report(self, booking_id, report, node):
        if report == "first_token":
            return self.pool.first_token(booking_id, self.now)
        return self.pool.finish(
            booking_id,
            self.now,
            failed=report != "finish",
            failed_node=node if report in ("blame", "busy") else "",
            busy=report == "busy",
            cancelled=report == "cancel",
        )


def decoding(traffic, name):
    running = traffic.nodes[name].load.bookings
    return {"running": running, "kv_usage": traffic.now % 100 / 1000 if running else 0.0}


def stuck(bad, **load):
    return lambda traffic, name: load if name == bad else decoding(traffic, name)


def unstreamed(fate):
    return lambda *asked: [event for event in fate(*asked) if event[1] != "first_token"]


def well(node, router):
    return SERVED


def failing(*nodes, fault=FAULTS["blamed"]):
    return lambda node, router: fault if node in nodes else SERVED


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    "per_s", [40, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 400))]
)
def test_a_bad_node_of_eight_gets_under_one_percent_after_its_first_20(fault, per_s):
    traffic = Traffic(per_s=per_s)
    traffic.run(200, well)
    traffic.tries.clear()
    traffic.run(3_000, failing("n3", fault=FAULTS[fault]))
    assert traffic.tries.count("n3") - 20 < 0.01 * len(traffic.tries)
    assert traffic.ejected <= {"n3"}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("nodes", [2, 3, 8])
def test_an_ejected_node_is_named_and_comes_back_when_it_is_well(fault, nodes):
    traffic = Traffic(nodes)
    traffic.run(1_000, failing("n1", fault=FAULTS[fault]))
    state, reason = traffic.nodes["n1"].health.describe()
    assert state is State.EJECTED
    assert ("hung" in reason) == fault.startswith("hung")
    warnings = {warning.kind: warning.nodes for warning in traffic.pool.warnings(traffic.now)}
    assert warnings["ejected_node"] == ("n1",)
    if traffic.nodes["n1"].load.bookings:
        traffic.wait(120)  # for the requests that hang to end
    traffic.run(1_000, well)
    assert not traffic.ejected
    assert "n1" in traffic.tries[-100:]


def test_a_node_that_fails_half_its_requests_is_ejected():
    traffic = Traffic()
    traffic.run(
        600, lambda node, _: failing("n1")(node, _) if traffic.rng.random() < 0.5 else SERVED
    )
    assert traffic.pool.ejection.count
    assert traffic.tries[300:].count("n1") < 15


def test_nodes_that_fail_together_are_all_ejected_but_never_more_than_half():
    traffic = Traffic()
    traffic.run(600, failing("n0", "n1", "n2"))
    assert traffic.ejected == {"n0", "n1", "n2"}
    traffic.run(1_000, failing(*(f"n{number}" for number in range(7))))
    assert len(traffic.ejected) <= 4


def test_an_ejected_node_serves_when_no_other_can():
    traffic = Traffic(nodes=2)
    traffic.run(100, failing("n1"))
    assert traffic.ejected == {"n1"}
    assert traffic.book(traffic.text(64), **only("n1")) == "n1"
    traffic.set_health("n0", down="it died")
    assert traffic.book(traffic.text(64)) == "n1"
    traffic.wait(1)
    assert not traffic.ejected


def test_an_engine_that_restarts_is_back_at_once():
    traffic = Traffic()
    traffic.run(200, failing("n1"))
    assert traffic.ejected == {"n1"}
    traffic.set_health("n1", down="it is restarting")
    traffic.wait(1)
    assert not traffic.ejected


@pytest.mark.parametrize("seed", range(12))
def test_random_mistakes_and_cancellations_of_callers_eject_nobody(seed):
    rng = random.Random(seed)
    traffic = Traffic(rng.choice([2, 3, 8, 32]), rng.choice([5, 50, 500]), seed=seed)
    share, streams = [0.02, 0.1, 0.3, 0.6][seed % 4], seed % 3

    def fate(node, router):
        if rng.random() < share:
            return [(rng.uniform(0.001, 0.1), rng.choice(["exception", "exception", "cancel"]))]
        first_s = rng.lognormvariate(-2, 0.7)
        return [(first_s, "first_token")] * bool(streams) + [
            (first_s + rng.expovariate(0.3), "finish")
        ]

    traffic.run(300, well)
    traffic.add("newcomer")
    traffic.run(2_500, fate)
    assert not traffic.pool.ejection.count


@pytest.mark.parametrize("report", ["blame", "exception", "cancel"])
def test_an_overloaded_pool_ejects_nobody(report):
    traffic = Traffic(per_s=100)
    free_at = dict.fromkeys(traffic.nodes, 0.0)

    def queue(node, router):  # each node serves about 4 a second, and callers give up after 10 s
        start = max(free_at[node], traffic.now)
        if start - traffic.now > 10:
            return [(10.0, report)]
        free_at[node] = start + traffic.rng.expovariate(4)
        wait_s = free_at[node] - traffic.now
        return [(wait_s, "first_token"), (wait_s + 2, "finish")]

    traffic.run(200, well)
    traffic.run(5_000, queue)
    assert not traffic.pool.ejection.count


def test_a_long_prefill_is_no_hang():
    traffic = Traffic()
    traffic.run(300, well)
    for tokens in [400_000] + [256] * 8:
        traffic.send(traffic.text(tokens), lambda *_: [(30, "finish")], **only("n1"))
    traffic.run(1_400, well)
    assert not traffic.pool.ejection.count


def test_one_bad_prompt_ejects_nobody_though_it_falls_back_over_every_node():
    traffic = Traffic(nodes=3)
    poison = traffic.text(512)
    for _ in range(40):
        traffic.run(1, well)
        node = traffic.book(poison)
        for other in traffic.nodes.keys() - {node}:
            moved = Request(b"", 513, booking_id=traffic.booking_id)
            traffic.pool.rebook(Booking(moved, traffic.nodes[other], traffic.now, 0), node)
            node = other
        traffic.pool.finish(traffic.booking_id, traffic.now, True, failed_node=node)
    assert not traffic.pool.ejection.count


@pytest.mark.parametrize("unreachable", [{"n0"}, {f"n{number}" for number in range(8)}], ids=len)
def test_a_router_that_is_cut_off_ejects_nobody(unreachable):
    traffic = Traffic()
    traffic.run(200, well)
    cut_off = failing(*unreachable)
    traffic.run(2_000, lambda node, router: cut_off(node, router) if router == "a" else SERVED)
    assert not traffic.pool.ejection.count


@pytest.mark.parametrize(
    ("fault", "returns"), [("blamed", 1), ("an exception of unknown cause", 2)]
)
def test_a_retry_leaves_the_node_that_failed_it_though_its_prompt_is_cached_there(fault, returns):
    traffic = Traffic(nodes=3)
    prompt = traffic.text(8_192)
    traffic.store("n1", prompt)
    traffic.run(4, failing("n1", fault=[(0, FAULTS[fault][0][1])]), prompt)
    assert traffic.tries[:returns] == ["n1"] * returns
    assert "n1" not in traffic.tries[returns:]


def queueing(traffic, name):
    """On n1, new requests wait behind long replies."""
    load = decoding(traffic, name)
    return load | {"running": 8, "waiting": load["running"]} if name == "n1" else load


def rounding(traffic, name):
    """Decoding does not show in its metrics."""
    return {"running": traffic.nodes[name].load.bookings, "kv_usage": 0.01}


@pytest.mark.parametrize(
    ("stream", "metrics", "seconds"),
    [
        (False, None, 20),
        (False, None, 100),
        (False, rounding, 20),
        (False, decoding, 20),
        (False, decoding, 200),  # past their leases
        (False, queueing, 100),
        (True, decoding, 100),  # thinking that is not shown
        (True, queueing, 100),
    ],
)
def test_long_replies_are_no_hang(stream, metrics, seconds):
    traffic = Traffic(per_s=10, metrics=metrics)
    traffic.run(300, well)
    for router in "ababab":  # one router's failures alone would be excused
        fate = failing("n1", fault=[(seconds, "finish")])
        traffic.send(traffic.text(256), fate, router, stream=stream, **only("n1"))
    for _ in range(10 * seconds + 20):
        traffic.wait(0.1)
        traffic.send(traffic.text(256), well, **only("n0", "n2", "n3"))
    assert not traffic.pool.ejection.count


def test_a_long_reply_of_a_pair_is_no_hang_of_its_idle_prefill_node():
    traffic = Traffic(nodes=3, per_s=10, stream=False, metrics=stuck("p"))
    traffic.add("p", role=Role.PREFILL)
    traffic.add("d", role=Role.DECODE)
    traffic.add("spare", role=Role.PREFILL)
    traffic.run(300, well)
    for router in "ababab":
        traffic.send(
            traffic.text(256), lambda *_: [(20, "finish")], router, pair=True, **only("p", "d")
        )
    traffic.run(250, well)
    assert not traffic.pool.ejection.count


HUNG_ENGINES = {
    "it takes nothing up": stuck("n3"),
    "it froze at work": stuck("n3", running=8, kv_usage=0.3),
    "requests pile up": lambda traffic, name: (
        rounding(traffic, name) if name == "n3" else decoding(traffic, name)
    ),
    "it loses its answers": lambda traffic, name: (
        decoding(traffic, name) | ({"running": 0} if name == "n3" else {})
    ),
    "it has no metrics": None,
}


@pytest.mark.parametrize("engine", HUNG_ENGINES)
@pytest.mark.parametrize("stream", [True, False])
def test_a_hung_engine_is_ejected_whether_or_not_replies_are_streamed(engine, stream):
    traffic = Traffic(per_s=20, stream=stream, metrics=HUNG_ENGINES[engine])
    fate = failing("n3", fault=[])
    traffic.run(3_000, fate if stream else unstreamed(fate))
    assert traffic.pool.ejection.count
    assert traffic.ejected <= {"n3"}
    assert traffic.tries.count("n3") <= 28


def seconds_until_it_serves(traffic, node):
    """In a quiet pool."""
    began = traffic.now
    while traffic.now - began < 300:
        traffic.wait(0.5)
        if traffic.send(traffic.text(256), well, **only(node, "n0")) == node:
            break
    return traffic.now - began


@pytest.mark.parametrize("report", ["busy", "blame"])
def test_a_node_that_refused_five_requests_takes_work_again_within_seconds(report):
    traffic = Traffic(nodes=3)
    traffic.run(300, well)
    for _ in range(5):
        traffic.send(traffic.text(256), lambda *_: [(0.01, report)], **only("n1"))
        traffic.run(3, failing("n1", fault=[(0.01, report)]))
    traffic.run(3, failing("n1", fault=[(0.01, report)]))
    assert traffic.pool.ejection.count == (report == "blame")
    assert seconds_until_it_serves(traffic, "n1") < 6


@pytest.mark.parametrize("report", ["busy", "blame"])
def test_a_node_that_was_full_for_minutes_takes_work_within_seconds_of_going_idle(report):
    def full(traffic, name):
        return decoding(traffic, name) | (
            {"running": 8, "kv_usage": traffic.now % 10 / 100} if name == "n1" else {}
        )

    traffic = Traffic(nodes=3, per_s=10, metrics=decoding)
    traffic.run(300, well)
    traffic.metrics = full
    for _ in range(10):
        traffic.send(traffic.text(256), lambda *_: [(0.01, report)], **only("n1"))
    traffic.run(1_500, failing("n1", fault=[(0.01, report)]))
    assert traffic.pool.ejection.count == (report == "blame")
    traffic.metrics = decoding
    assert seconds_until_it_serves(traffic, "n1") < 6


@pytest.mark.parametrize("metrics", [None, decoding, stuck("n3", running=2)])
@pytest.mark.parametrize("per_s", [2, 40, pytest.param(400, marks=pytest.mark.slow)])
def test_a_node_that_is_busy_for_good_without_working_gets_few_requests(per_s, metrics):
    traffic = Traffic(per_s=per_s, metrics=metrics)
    traffic.run(3_000, failing("n3", fault=[(0.01, "busy")]))
    assert traffic.tries.count("n3") <= 30
    assert traffic.ejected <= {"n3"}


def test_busy_nodes_serve_when_no_other_can():
    traffic = Traffic(nodes=2)
    traffic.run(500, lambda *_: [(0.01, "busy")])
    assert set(traffic.tries[-50:]) == {"n0", "n1"}
    assert not traffic.pool.ejection.count
