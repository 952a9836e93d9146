"""The Dockerfile's build stage, run without a container engine."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.deploy.programs import CHART, CHECKOUT, DEPLOY, output

DOCKERFILE = (DEPLOY / "Dockerfile").read_text()


def copy_context(target):
    """.dockerignore is `*`, then the names to keep, then patterns to drop at any depth."""
    everything, *rules = re.findall(r"^[^#\n].*", (CHECKOUT / ".dockerignore").read_text(), re.M)
    assert everything == "*"
    dropped = shutil.ignore_patterns(*(r.removeprefix("**/") for r in rules if r[0] != "!"))
    target.mkdir()
    for name in (rule[1:] for rule in rules if rule[0] == "!"):
        if (CHECKOUT / name).is_dir():
            shutil.copytree(CHECKOUT / name, target / name, ignore=dropped)
        else:
            shutil.copy(CHECKOUT / name, target)


def test_the_context_has_every_package_and_no_secret(tmp_path):
    context = tmp_path / "context"
    copy_context(context)

    def packages(root):
        return {path.relative_to(root) for path in root.glob("*/kvatlas*/__init__.py")}

    assert packages(context) == packages(CHECKOUT)
    assert not (context / "deploy").exists() and not any(context.rglob("*.so"))


def test_the_image_runs_as_the_user_that_the_chart_names():
    user = re.findall(r"^USER (\d+):\1$", DOCKERFILE, re.M)[-1]
    assert user != "0" and f"runAsUser: {user}\n" in (CHART / "templates/_pods.tpl").read_text()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_install_steps_give_a_kvatlas_that_runs_without_its_sources(tmp_path):
    context, prefix, tools = tmp_path / "context", tmp_path / "opt", tmp_path / "tools"
    copy_context(context)
    tools.mkdir()
    (tools / "python").symlink_to(Path(sys.executable).resolve())
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    env["PATH"] = f"{tools}:/usr/bin:/bin"

    steps = re.findall(r"^RUN (.*)", DOCKERFILE.split("\nFROM ")[1], re.M)
    assert steps
    for step in steps:
        output("sh", "-c", step.replace("/opt/kvatlas", str(prefix)), cwd=context, env=env)
    shutil.rmtree(context)

    alone = {"cwd": tmp_path, "env": {"PATH": str(prefix / "bin")}}
    for name in ("server", "agent", "gateway"):
        assert f"Usage: kvatlas {name}" in output("kvatlas", name, "--help", **alone)
    # --help loads none of these, and they load the kernels and every library.
    modules = "kvatlas_server.serve, kvatlas_agent.agent, kvatlas_gateway.http.server"
    output("python", "-c", f"import {modules}", **alone)
