"""A pool whose last engine is gone stays known, and its requests wait for the next one."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.gateway.rig import Gateway, new_text
from tests.support.cluster import Cluster
from tests.support.engines import Fleet
from tests.support.processes import run_kvatlas, wait_until

FORGET_SOON = "--forget-after-s", "5"


def scale_to_zero(fleet):
    fleet.agents.pop().kill()
    fleet.engines.pop().stop()
    wait_until(lambda: "Pool sim: no nodes" in status(fleet), 30)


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
    with Fleet(processes, 1, server=processes.server(*FORGET_SOON), aliases=("latest",)) as fleet:
        scale_to_zero(fleet)
        fleet.server.stop()
        fleet.server.start()
        assert_a_request_waits_for_an_engine(fleet, fleet.server)


def test_a_pool_at_zero_outlasts_its_home(processes):
    cluster = Cluster(processes, flags=FORGET_SOON)
    home, standby, other = cluster.order_for("sim")
    with Fleet(processes, 1, server=other, aliases=("latest",)) as fleet:
        scale_to_zero(fleet)
        home.stop()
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
    with Fleet(processes, 1, server=processes.server(*FORGET_SOON)) as fleet:
        scale_to_zero(fleet)
        fleet.start_engine(model="successor", aliases=("sim",))
        wait_until(lambda: "Pool sim" not in status(fleet))
        with Gateway(fleet) as gateway:
            assert gateway.chat("Who answers?")[1].choices
