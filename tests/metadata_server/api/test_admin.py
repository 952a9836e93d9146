"""The operators' commands, against a real server and agent."""

import json

import pytest

from kvatlas import Client, NoEligibleNodeError
from tests.support.nodes import MODEL, Nodes, cached, prompt
from tests.support.processes import run_kvatlas, wait_until
from tests.support.publisher import CLEARED

WARM = prompt(1)


class Rig:
    def __init__(self, processes, media=("GPU", "CPU", "STORAGE")):
        self.server = processes.server()
        self.client = processes.closing(Client(self.server.address, timeout_s=30))
        self.nodes = Nodes(processes, self.server.address, ["a", "b"], "--model-version", "v1")
        for node in "ab":
            for medium in media:
                self.nodes.store(node, WARM, medium=medium)
        self.nodes.settle(self.client)

    def run(self, *words, stdin=None):
        where = ("--model", MODEL) if "--model" not in words else ()
        return run_kvatlas(*words, *where, "--server", self.server.address, stdin=stdin)

    def ok(self, *words, stdin=None):
        result = self.run(*words, stdin=stdin)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def chosen(self, **options):
        """Every node that may take the request."""
        with self.client.place(MODEL, WARM, fallbacks=8, **options) as placement:
            return {placement.node, *(target.node for target in placement.fallbacks)}

    def wait_for(self, **standing):
        def now():
            return {node.node: f"{node.state} {node.version}" for node in self.client.nodes(MODEL)}

        wait_until(lambda: now() == standing)


@pytest.fixture
def rig(processes):
    return Rig(processes)


def test_invalidated_version_gets_no_credit_whatever_comes_later(rig):
    mark = wait_until(lambda: rig.client.invalidation_mark(MODEL))
    assert "no traffic goes to a, b" in rig.ok("version", "invalidate", "v1")
    assert cached(rig.client, WARM) == cached(rig.client, WARM, version="v1") == {}
    assert rig.client.invalidation_mark(MODEL) != mark
    rig.nodes.store("a", prompt(2))
    for process in (rig.server, rig.nodes.agent):
        process.kill()
        process.start()
        rig.nodes.settle(rig.client)
        assert cached(rig.client, WARM) == cached(rig.client, prompt(2)) == {}
    with pytest.raises(NoEligibleNodeError, match="2 stale"):
        rig.chosen()

    rig.ok("version", "move", "v1", "--node", "a", "--flushed")
    rig.wait_for(a="ready v1", b="stale v1")
    rig.nodes.store("a", prompt(3))
    rig.nodes.settle(rig.client)
    assert (cached(rig.client, WARM), cached(rig.client, prompt(3))) == ({}, {"a": 128})


def test_rollout_serves_two_versions_and_then_one(processes):
    rig = Rig(processes, media=("GPU", "CPU"))  # no flush is trusted to reach a disk
    rig.ok("version", "move", "v2", "--node", "b")
    assert cached(rig.client, WARM) == {"a": 128}
    rig.wait_for(a="ready v1", b="stale v2")
    assert rig.chosen() == {"a"}
    rig.nodes.engines["b"].send(CLEARED)
    rig.wait_for(a="ready v1", b="ready v2")
    assert (rig.chosen(), rig.chosen(version="v2")) == ({"a", "b"}, {"b"})

    rig.ok("version", "serve", "v2")
    assert (rig.chosen(), rig.chosen(version="v1")) == ({"b"}, {"a"})
    listed = json.loads(rig.ok("version", "list", "--json"))["versions"]
    assert [(v["version"], v["serving"], v["nodes"]) for v in listed] == [
        ("v1", False, ["a"]),
        ("v2", True, ["b"]),
    ]
    assert "no node runs 'v3'" in rig.run("version", "serve", "v3").stderr


def test_serving_only_an_invalidated_version_is_refused(rig):
    rig.ok("version", "move", "v2", "--node", "b", "--flushed")
    rig.ok("version", "invalidate", "v1")
    rig.wait_for(a="stale v1", b="ready v2")
    assert "'v1' are invalidated, so none of 'm' would" in rig.run("version", "serve", "v1").stderr
    assert rig.chosen() == {"b"}


def test_adapter_is_invalidated_alone(rig):
    rig.nodes.store("a", WARM, lora="sql")
    rig.nodes.store("a", WARM, lora="poetry")
    rig.nodes.settle(rig.client)
    rig.nodes.agent.freeze()
    rig.ok("version", "invalidate", "--adapter", "sql")
    assert cached(rig.client, WARM, lora="sql") == {}
    rig.nodes.agent.thaw()
    wait_until(lambda: rig.client.nodes(MODEL)[0].blocks == 4 * 8)
    rig.nodes.store("a", prompt(2), lora="sql")
    rig.nodes.settle(rig.client)
    wait_until(lambda: cached(rig.client, prompt(2), lora="sql") == {"a": 128})
    assert cached(rig.client, WARM, lora="sql") == {}
    assert cached(rig.client, WARM, lora="poetry") == {"a": 128}
    assert cached(rig.client, WARM) == {"a": 128, "b": 128}


def test_node_is_drained_undrained_and_removed(rig):
    rig.ok("node", "drain", "a")
    assert rig.chosen() == {"b"}
    rig.ok("node", "undrain", "a")
    assert rig.chosen() == {"a", "b"}
    rig.ok("node", "remove", "b")
    rig.nodes.store("b", prompt(2))
    wait_until(lambda: "removed by an operator" in rig.nodes.agent.log)
    assert [node.node for node in rig.client.nodes(MODEL)] == ["a"]
    assert "there is no node 'c'" in rig.run("node", "drain", "c").stderr
    assert "known models: 'm'" in rig.run("version", "invalidate", "v1", "--model", "x").stderr


def test_zone_latency_is_priced_in(rig, processes):
    far = Nodes(processes, rig.server.address, ["far"], "--zone", "west")
    far.store("far", prompt(2))
    far.settle(rig.client)
    client = processes.closing(Client(rig.server.address, zone="east", timeout_s=30))
    with client.place(MODEL, prompt(2), costs=True) as placement:
        assert (placement.node, placement.cost.network_ms) == ("far", 2.0)
    rig.ok("pool", "set", "--zone-latency", "east,west=5")
    rig.ok("pool", "set", "--zone-latency", "west,east=900")
    assert rig.ok("pool", "show").splitlines()[-1].split() == ["zone-latency", "west,east=900"]
    with client.place(MODEL, prompt(2)) as placement:
        assert placement.node != "far"
    assert "max_share is 7" in rig.run("pool", "set", "--max-share", 7).stderr


def test_explain_shows_every_node_and_books_nothing(rig):
    rig.nodes.store("b", prompt(2))
    rig.nodes.settle(rig.client)
    rig.ok("node", "drain", "a")
    lines = rig.ok("explain", "-", stdin=json.dumps({"tokens": prompt(2)})).splitlines()
    assert lines[0].startswith("129 tokens; b wins")
    assert lines[-2].split()[:4] == ["*", "b", "128", "128"]
    assert lines[-1].endswith("excluded: draining")
    assert {node.bookings for node in rig.client.nodes(MODEL)} == {0}
