from kvatlas.transport.views import servers_of
from kvatlas_agent.uplink.assignment import SHARD_MOVE_S, Assignment
from kvatlas_core.shards import HOME_SHARD, owners, shard_of
from kvatlas_proto.v1.registry_pb2 import Member, PoolRecord, PoolSettings, Registry, View
from tests.node_agent.rig import new_node

NODES = [new_node(f"n{number}") for number in range(12)]


def cluster(addresses, revision=1, shards=1):
    pools = {"m": PoolRecord(settings=PoolSettings(shards=shards))}
    return View(
        registry=Registry(id=1, revision=1, pools=pools),
        members=[Member(address=address) for address in addresses],
        members_revision=revision,
    )


def served(plan, node):
    return {address: nodes[node] for address, nodes in plan.items() if node in nodes}


def test_the_first_lone_server_to_answer_gets_everything_until_it_fails():
    assignment = Assignment(["a", "b"])
    assert assignment.plan(NODES, [], 0) == {"a": {}, "b": {}}
    assignment.heard("b", View(registry=Registry(id=1)), ["b"])
    assignment.heard("a", View(registry=Registry(id=2)), ["a", "b"])
    assert assignment.plan(NODES, ["a", "b"], 0) == {"b": dict.fromkeys(NODES, True)}
    assert "a" in assignment.plan(NODES, [], 1)
    assignment.heard("a", View(registry=Registry(id=2)), ["a"])
    assert assignment.plan(NODES, ["a"], 2)["a"] == dict.fromkeys(NODES, True)


def test_owners_get_the_keys_and_the_home_shard_only_heartbeats():
    assignment, view = Assignment(["seed"]), cluster("abcde", shards=4)
    assignment.heard("seed", view, ["seed"])
    plan = assignment.plan(NODES, list("abcde"), 0)
    assert "seed" not in plan
    assert not all(all(nodes.values()) for nodes in plan.values())
    for node in NODES:
        home = dict.fromkeys(owners(servers_of(view), "m", HOME_SHARD), False)
        own = dict.fromkeys(owners(servers_of(view), "m", shard_of(node.name, 4)), True)
        assert served(plan, node) == home | own


def test_a_former_owner_is_served_a_while_longer():
    assignment = Assignment(["a"])
    assignment.heard("a", cluster("ab"), ["a"])
    assignment.plan(NODES, ["a"], 0)
    assignment.heard("a", cluster("bc", revision=2), ["a"])
    for now, expected in (1, "abc"), (SHARD_MOVE_S, "abc"), (SHARD_MOVE_S + 1, "bc"):
        assert assignment.plan(NODES, ["b"], now).keys() == set(expected)


def test_the_seeds_are_asked_again_when_no_server_answers():
    assignment = Assignment(["seed"])
    assignment.heard("seed", cluster("ab"), ["seed"])
    assert assignment.plan(NODES, [], 0)["seed"] == {}
