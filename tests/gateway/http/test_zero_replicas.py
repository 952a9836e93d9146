"""A pool whose last engine is gone stays known, and its requests wait for the next one."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from kvatlas import NoEligibleNodeError
from tests.gateway.rig import Gateway, new_text
from tests.support.cluster import Cluster
from tests.support.engines import Fleet
from tests.support.processes import run_kvatlas, wait_until


def scale_to_zero(fleet, home):
    before = home.metric("kvatlas_registry_revision")
    fleet.agents.pop().kill()
    fleet.engines.pop().stop()
    wait_until(lambda: home.metric("kvatlas_registry_revision") > before, 30)


def status(fleet):
    return run_kvatlas("status", "--server", fleet.server.address).stdout


def assert_a_request_waits_for_an_engine(fleet, home):
    assert home.metric("kvatlas_needed_nodes") == 0 and "Outage" not in status(fleet)
    with Gateway(fleet) as gateway, ThreadPoolExecutor(1) as threads:
        assert [model.id for model in gateway.openai.models.list()] == ["latest", "sim"]
        reply = threads.submit(gateway.chat, new_text(), model="latest")
        wait_until(lambda: home.metric("kvatlas_held_requests") == 1)
        assert home.metric("kvatlas_needed_nodes") == 1
        assert "Outage in sim: The pool has no nodes" in status(fleet)
        fleet.start_engine()
        headers, completion = reply.result(60)
    assert int(headers["x-kvatlas-prompt-tokens"]) == completion.usage.prompt_tokens
    assert "wait;dur=" in headers["server-timing"]


def test_a_pool_at_zero_outlasts_a_restart_of_its_server_and_gateway(processes):
    with Fleet(processes, 1, aliases=("latest",)) as fleet:
        scale_to_zero(fleet, fleet.server)
        fleet.server.stop()
        fleet.server.start()
        assert_a_request_waits_for_an_engine(fleet, fleet.server)


def test_a_pool_at_zero_outlasts_its_home(processes):
    cluster = Cluster(processes, flags=("--forget-after-s", "5"))
    home, standby, other = cluster.order_for("sim")
    with Fleet(processes, 1, server=other, aliases=("latest",)) as fleet:
        scale_to_zero(fleet, home)
        home.stop()
        wait_until(lambda: "Pool sim: no nodes" in status(fleet))
        assert_a_request_waits_for_an_engine(fleet, standby)


def test_a_request_is_refused_when_no_engine_comes_and_a_forgotten_pool_is_unknown(processes):
    with Fleet(processes, 1) as fleet, Gateway(fleet, max_wait_s=0.2) as gateway:
        flags = "--model", "sim", "--server", fleet.server.address
        assert "still has nodes" in run_kvatlas("pool", "forget", *flags).stderr
        run_kvatlas("node", "remove", fleet.client.nodes()[0].node, *flags)
        wait_until(lambda: "Pool sim: no nodes" in status(fleet))
        with pytest.raises(openai.InternalServerError, match="no nodes"):
            gateway.chat("Anyone there?")
        assert fleet.server.metric("kvatlas_needed_nodes") == 1
        assert run_kvatlas("pool", "forget", *flags).returncode == 0
        wait_until(lambda: not gateway.openai.models.list().data)
        with pytest.raises(openai.NotFoundError):
            gateway.chat("Anyone there?")


def test_a_pool_at_zero_gives_up_a_name_that_another_pool_serves(processes):
    with Fleet(processes, 1, server=processes.server("--forget-after-s", "5")) as fleet:
        scale_to_zero(fleet, fleet.server)
        fleet.start_engine(model="successor", aliases=("sim",))
        wait_until(lambda: "Pool successor" in (shown := status(fleet)) and "Pool sim" not in shown)
        changed = run_kvatlas(
            "pool", "set", "--model", "sim", "--shards", "1", "--server", fleet.server.address
        )
        assert "has no node" not in changed.stdout
        with Gateway(fleet) as gateway:
            assert gateway.chat("Who answers?")[1].choices


def test_a_request_outlasts_a_host_that_was_killed_without_a_drain(processes):
    with Fleet(processes, 1) as fleet, Gateway(fleet) as gateway, ThreadPoolExecutor(1) as threads:
        fleet.agents.pop().kill()
        fleet.engines.pop().stop()
        reply = threads.submit(gateway.chat, new_text())
        wait_until(lambda: fleet.server.metric("kvatlas_needed_nodes") == 1)
        fleet.start_engine()
        assert reply.result(60)[1].choices


def test_forgetting_a_pool_ends_the_wait_of_its_requests(processes):
    with Fleet(processes, 1) as fleet, ThreadPoolExecutor(1) as threads:
        flags = "--model", "sim", "--server", fleet.server.address
        run_kvatlas("node", "drain", fleet.client.nodes()[0].node, *flags)
        scale_to_zero(fleet, fleet.server)
        assert "Outage" not in status(fleet)
        placing = threads.submit(fleet.client.place, "sim", [1], wait_s=100)
        wait_until(lambda: fleet.server.metric("kvatlas_held_requests") == 1)
        assert run_kvatlas("pool", "forget", *flags).returncode == 0
        with pytest.raises(NoEligibleNodeError, match="forgotten"):
            placing.result(30)
