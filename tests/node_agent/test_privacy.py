"""Prompts stay on their host, and the agent speaks TLS on both sides."""

import ssl
import urllib.request

import pytest
import trustme
import zmq

from kvatlas import KvatlasError
from tests.support.engines import Fleet, SimulatedEngine
from tests.support.processes import free_address, run_kvatlas, wait_until


def test_status_names_the_engines_whose_sockets_are_open_without_need(pool, server):
    engines = {name: pool.engine() for name in ("private", "events", "replay")}
    for name, field in ("events", "endpoint"), ("replay", "replay_endpoint"):
        source = engines[name].routes["/kv_event_sources"][0]
        source[field] = source[field].replace("127.0.0.1", "*")  # it only says so
    pool.attach(**engines)
    for name in engines:
        pool.wait(name, state="ready")
    shown = run_kvatlas("status", "--server", server.address, "--json").stdout
    warning = shown.partition('"kind": "open_event_sockets"')[2].partition("}")[0]
    assert [name for name in engines if f'"{name}"' in warning] == ["events", "replay"]
    assert "tcp://127.0.0.1" in warning


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
def test_loopback_sockets_of_all_ranks_are_heard_again_after_the_agent_restarts(processes, dialect):
    with Fleet(processes, 1, dialect=dialect, ranks=2) as fleet:
        (engine,), (agent,) = fleet.engines, fleet.agents
        engine.prefill(range(100), rank=1)
        agent.kill()
        engine.prefill(range(200), rank=1)
        agent.start()
        fleet.settle()
        engine.prefill(range(300), rank=1)
        fleet.settle()
        assert sorted((n.state, n.blocks) for n in fleet.client.nodes()) == [
            ("ready", 0),
            ("ready", 18),
        ]


def test_an_event_port_that_a_leaving_agent_still_holds_is_taken_once_it_is_free(processes):
    with Fleet(processes, 0) as fleet, SimulatedEngine() as engine:
        with zmq.Context() as context, context.socket(zmq.SUB) as leaving:
            leaving.bind(engine.settings.events)
            flags = ["--engine-url", engine.url, "--data-dir", processes.folder / "agent"]
            processes.kvatlas("agent", "--server", fleet.server.address, *flags)
            wait_until(lambda: fleet.client.nodes(), retry_on=KvatlasError)
        wait_until(lambda: fleet.client.nodes()[0].state == "ready")


def test_the_mirror_is_private_in_a_data_directory_that_is_not(pool, processes):
    folder = processes.folder / "agent-n"
    (folder / "mirror").mkdir(parents=True)
    for path in folder, folder / "mirror":
        path.chmod(0o755)
    pool.attach(n=pool.engine())
    pool.wait("n", state="ready")
    assert (folder / "mirror").stat().st_mode & 0o077 == 0


def test_an_engine_behind_mutual_tls_is_followed_and_the_agents_port_speaks_tls(
    pool, processes, tmp_path
):
    authority, ca, pem = trustme.CA(), tmp_path / "ca.crt", tmp_path / "both.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    demanding = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=ca)
    demanding.load_cert_chain(pem)
    demanding.verify_mode = ssl.CERT_REQUIRED

    engine, http = pool.engine(), free_address()
    engine._http.socket = demanding.wrap_socket(engine._http.socket, server_side=True)
    engine.url = engine.url.replace("http:", "https:")
    flags = ["--engine-ca", ca, "--engine-cert", pem, "--engine-key", pem]
    pool.attach(*flags, "--http", http, "--http-cert", pem, "--http-key", pem, n=engine)
    pool.wait("n", state="ready")
    trusting = ssl.create_default_context(cafile=ca)
    with urllib.request.urlopen(f"https://{http}/metrics", context=trusting) as page:
        assert b'kvatlas_agent_engine_up{node="n"} 1' in page.read()
