"""Each way of installing the last commit gives a kvatlas that runs away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CHECKOUT = Path(__file__).parents[2]


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    ended = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """What to give pip. Built from a clone, so that no uncommitted file can help."""
    clone = tmp_path_factory.mktemp("clone")
    run("git", "clone", "--quiet", CHECKOUT, ".", cwd=clone)
    run(sys.executable, "-m", "build", cwd=clone)
    (wheel,), (sdist,) = clone.glob("dist/*.whl"), clone.glob("dist/*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_demo_runs_in_a_fresh_environment(sources, source, tmp_path):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    programs = tmp_path / "venv" / "bin"
    run(programs / "pip", "install", "--quiet", sources[source], cwd=tmp_path)

    assert "Hit rate" in run(programs / "kvatlas", "demo", cwd=tmp_path)

    # A plain install has every subcommand, whatever extras some of their flags need.
    listing = run(programs / "kvatlas", "--help", cwd=tmp_path).split("Commands:\n")[1]
    for line in listing.split("\n\n")[0].splitlines():
        assert "Usage:" in run(programs / "kvatlas", line.split()[0], "--help", cwd=tmp_path)
