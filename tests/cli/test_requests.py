"""`kvatlas requests`, for callers of the client library."""

import json

import pytest

from kvatlas import Client, InvalidRequestError, NoEligibleNodeError
from tests.support.cluster import Cluster
from tests.support.nodes import Nodes, prompt
from tests.support.processes import run_kvatlas, wait_until


def test_any_server_lists_and_explains_the_requests_of_every_router(processes):
    cluster = Cluster(processes, members=2)
    nodes = Nodes(processes, cluster.addresses[0], ["a", "b"])
    client = processes.closing(Client(cluster.addresses, timeout_s=30))
    nodes.store("a", prompt(1))
    nodes.settle(client)
    cluster.wait_for_homes(model := client.nodes()[0].model)
    where = "--server", cluster.order_for(model)[-1].address

    def listed(*flags):
        printed = run_kvatlas("requests", *flags, "--json", *where).stdout
        return [record["id"] for record in json.loads(printed)["requests"]]

    slow = client.place(model, prompt(2), request_id="slow", nodes=["b"], tokenize_s=30)
    lost = client.place(model, prompt(1), tenant="acme")
    assert (slow.miss.cause, lost.miss) == ("new", None)
    lost.finish(cached_tokens=0)
    with pytest.raises(NoEligibleNodeError):
        client.place(model, prompt(3), request_id="refused\x1b[2J", version="none")
    with pytest.raises(InvalidRequestError, match="request_id is longer than 128"):
        client.place(model, prompt(3), request_id="x" * 129)

    assert listed() == ["refused\x1b[2J", lost.request_id, "slow"]
    assert listed("--node", "b") == listed("--slower-than-s", "29") == ["slow"]
    assert listed("--slowest", "--limit", "1") == ["slow"]
    assert listed("--tenant", "acme") == [lost.request_id]
    table = run_kvatlas("requests", *where).stdout
    assert "\x1b" not in table and " open " in table

    def story(name):
        return run_kvatlas("requests", name, *where).stdout

    wait_until(lambda: "Miss:      evicted; 128 tokens" in story(lost.request_id))
    assert "Runner-up: b, with 0 tokens cached" in story(lost.request_id)
    assert "Refused:   2 at version 'default'" in story("refused\x1b[2J")
    assert "no request 'other' is known" in run_kvatlas("requests", "other", *where).stderr
