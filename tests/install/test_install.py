"""Each way of installing the last commit gives a kvatlas that runs away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvatlas_cli.main import SUBCOMMANDS
from tests.support.engines import Fleet

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CHECKOUT = Path(__file__).parents[2]


def run(*command, cwd, **more):
    own = "PYTHONPATH", "KVATLAS_INTERPRETED"
    env = {name: value for name, value in os.environ.items() if name not in own} | more
    ended = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """What to give pip. Built from a clone, so that no uncommitted file can help."""
    clone = tmp_path_factory.mktemp("clone")
    run("git", "clone", "--quiet", CHECKOUT, ".", cwd=clone)
    run("make", "wheels", f"PYTHON={sys.executable}", cwd=clone)
    (wheel,), (sdist,) = clone.glob("dist/*manylinux*.whl"), clone.glob("build/wheels/*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}


@pytest.fixture(scope="module", params=["wheel", "sdist", "git"])
def kvatlas(sources, request, tmp_path_factory):
    """The command, in a fresh environment without extras."""
    folder = tmp_path_factory.mktemp(request.param)
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    compiler = {"CC": "false"} if request.param == "wheel" else {}
    run("venv/bin/pip", "install", "--quiet", sources[request.param], cwd=folder, **compiler)
    return folder / "venv" / "bin" / "kvatlas"


def test_the_demo_runs(kvatlas, tmp_path):
    assert "Hit rate" in run(kvatlas, "demo", cwd=tmp_path)


def test_every_subcommand_loads_without_extras(kvatlas, tmp_path):
    for name in SUBCOMMANDS:
        assert "Usage:" in run(kvatlas, name, "--help", cwd=tmp_path)


def test_the_client_alone_is_small_and_places_a_request(processes, tmp_path):
    run("git", "clone", "--quiet", CHECKOUT, "clone", cwd=tmp_path)
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    run("../venv/bin/pip", "install", "--quiet", "./client", cwd=tmp_path / "clone")
    installed = run("venv/bin/pip", "freeze", cwd=tmp_path).splitlines()
    assert len(installed) <= 8, installed
    with Fleet(processes, 1) as fleet:
        script = (
            "import kvatlas, kvatlas.text\n"
            f"with kvatlas.Client({fleet.server.address!r}, timeout_s=30) as atlas:\n"
            f"    print(atlas.place({fleet.model!r}, range(100)).endpoint)"
        )
        assert run("venv/bin/python", "-c", script, cwd=tmp_path).strip() == fleet.engines[0].url
