"""The policy in the manual, in the simulator and in a server."""

import json
import re
from pathlib import Path

import pytest

from kvatlas import Client
from tests.support.nodes import MODEL, Nodes, prompt
from tests.support.processes import run_kvatlas

PAGE = (Path(__file__).parents[2] / "docs/guides/policies.md").read_text()
BROKEN = "class Broken:\n    def choose(self, arrival):\n        return 1 / 0\n"


@pytest.fixture
def env(tmp_path):
    (tmp_path / "short_queue.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.S)[1])
    (tmp_path / "broken.py").write_text(BROKEN)
    return {"PYTHONPATH": str(tmp_path)}


def simulate(tmp_path, env, *policies):
    """A burst of requests on one long prefix."""
    row = {"timestamp": 0, "input_length": 512 * 101, "output_length": 1}
    rows = (json.dumps(row | {"hash_ids": [*range(100), 100 + n]}) for n in range(20))
    (tmp_path / "trace").write_text("\n".join(rows))
    return run_kvatlas("simulate", tmp_path / "trace", "--json", "--policy", *policies, env=env)


def test_the_manuals_policy_runs_in_the_simulator(tmp_path, env):
    done = simulate(tmp_path, env, "kvatlas", "short_queue:ShortQueue")
    default, own = json.loads(done.stdout)["policies"].values()
    assert own["hit_rate"] < default["hit_rate"]


def test_the_manuals_policy_runs_in_the_server(processes, env):
    server = processes.server("--policy", "short_queue:ShortQueue", env=env)
    nodes, client = (
        Nodes(processes, server.address, ["a", "b"]),
        Client(server.address, timeout_s=30),
    )
    with client:
        nodes.settle(client)
        client.place(MODEL, prompt(1, blocks=4_000), nodes=["a"])
        tokens = json.dumps(prompt(1, blocks=4_000))
        done = run_kvatlas(
            "explain", "-", "--server", server.address, "--model", MODEL, stdin=tokens
        )
    assert "a has a long queue" in done.stdout


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ("broken:Broken", "ZeroDivisionError: division by zero (broken.py, line 3)"),
        ("broken:Absent", "has no attribute 'Absent'"),
        ("collections:Counter", "no method `choose`"),
    ],
)
def test_the_simulator_names_a_policys_fault(tmp_path, env, policy, cause):
    done = simulate(tmp_path, env, policy)
    assert done.returncode
    assert cause in " ".join(done.stderr.split())
