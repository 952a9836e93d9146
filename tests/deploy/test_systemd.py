import re
import sys

import pytest

from tests.deploy.programs import DEPLOY, run, tool

UNITS = sorted((DEPLOY / "systemd").glob("*.service"))


def complaints(text, folder):
    """systemd only warns of an unknown setting, so the exit status says too little."""
    unit = folder / "kvatlas-checked.service"
    # It also wants the executable to exist.
    unit.write_text(text.replace("/opt/kvatlas/bin/kvatlas", sys.executable))
    ended = run(tool("systemd-analyze"), "verify", unit)
    ours = [line for line in ended.stderr.splitlines() if unit.name in line]
    return ours or ([ended.stderr] if ended.returncode else [])


@pytest.mark.parametrize("unit", UNITS, ids=lambda path: path.stem)
def test_systemd_accepts_the_unit(unit, tmp_path):
    assert complaints(unit.read_text(), tmp_path) == []


def test_the_check_sees_a_misspelt_setting(tmp_path):
    assert complaints(UNITS[0].read_text().replace("RestartSec", "RestartSecs"), tmp_path)


def test_each_unit_runs_as_a_user_of_its_own():
    users = [re.search(r"^User=(.*)", unit.read_text(), re.M)[1] for unit in UNITS]
    made = re.findall(r"^u (\S+)", (DEPLOY / "systemd" / "kvatlas.sysusers").read_text(), re.M)
    assert sorted(users) == sorted(made) and len(set(users)) == 3
