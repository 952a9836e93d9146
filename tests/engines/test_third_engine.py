"""An engine other than vLLM and SGLang: with an adapter of its own, and without one."""

import importlib
import sys
from pathlib import Path
from types import SimpleNamespace

from kvatlas_engines import ADAPTERS
from tests.gateway.rig import Gateway
from tests.support.nodes import block_hashes, prompt
from tests.support.processes import run_kvatlas, wait_until
from tests.support.publisher import stored
from tests.support.scripted import ScriptedPool, cards
from tests.support.status import status_of

TOKENS = prompt(1)
WITH_ACME = "import tests.engines.acme; from kvatlas_cli.main import main; main()"


def acme_engine(pool):
    engine = pool.engine()
    sockets = {"events": engine.publishers[0].events, "replay": engine.publishers[0].replay}
    engine.routes.clear()
    engine.routes |= {
        "/health": 200,
        "/v1/models": cards("m", owner="acme-inc", adapters={"poet": "/poet"}),
        "/acme/about": {"build": "7.1"} | sockets,
        "/metrics": "acme_active 2\n",
        "/tokenize": {"tokens": TOKENS},
        "/v1/chat/completions": {"choices": []},
    }
    return engine


def test_one_folder_and_one_registration_add_an_engine(processes, request):
    importlib.import_module("tests.engines.acme")
    request.addfinalizer(lambda: ADAPTERS.pop("acme"))
    server = processes.server()
    pool = ScriptedPool(processes, server.address)
    engines = {name: acme_engine(pool) for name in ("cold", "warm")}
    flags = [f for name, e in engines.items() for f in ("--node", name, "--engine-url", e.url)]
    processes.program(
        *(
            sys.executable,
            "-c",
            f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); {WITH_ACME}",
        ),
        *("agent", "--server", server.address, "--data-dir", processes.folder / "agent", *flags),
    )
    for name in engines:
        pool.wait(name, state="ready", engine="acme", engine_release="7.1", running=2)
    engines["warm"].send(stored(block_hashes(TOKENS), TOKENS[:128]))
    wait_until(lambda: pool.cached(TOKENS)["warm"] == 128)

    with Gateway(SimpleNamespace(server=server, model="m", secret=b"")) as gateway:
        headers, _ = gateway.chat("Hello")
        assert (headers["x-kvatlas-node"], headers["x-kvatlas-cached-tokens"]) == ("warm", "128")
        node = gateway.chat("Hello", model="poet")[0]["x-kvatlas-node"]
    assert engines[node].posted[-1][1]["model"] == "m+poet"


def test_an_engine_without_an_adapter_is_said_to_be_unknown_and_is_asked_nothing_of_vllms(
    processes,
):
    server = processes.server()
    pool = ScriptedPool(processes, server.address)
    engine = acme_engine(pool)
    flags = ["--server", server.address, "--data-dir", processes.folder / "refused"]
    ended = run_kvatlas("agent", "--engine-url", engine.url, *flags)
    assert ended.returncode == 1 and "unknown kind" in ended.stderr and "acme-inc" in ended.stderr

    sockets = engine.publishers[0]
    agent = pool.attach(*sockets.flags, node=engine)
    pool.wait("node", state="ready", engine="unknown")
    assert "unknown kind" in agent.log
    assert [warning.kind for warning in status_of(server).pools[0].warnings] == ["unknown_engine"]
    with Gateway(SimpleNamespace(server=server, model="m", secret=b"")) as gateway:
        assert gateway.chat("Hello")[0]["x-kvatlas-prompt-tokens"] == str(len(TOKENS))
    assert set(engine.asked) <= engine.routes.keys()
