import contextlib
import os
import signal
import sys
from itertools import islice
from pathlib import Path

import pytest

from tests.support.processes import Processes, unshared_ports, wait_until
from tests.support.watchdog import descendants, is_running

CHECKOUT = Path(__file__).parents[2]


def test_two_users_are_never_given_the_same_port_though_neither_binds_it():
    with contextlib.closing(unshared_ports()) as one, contextlib.closing(unshared_ports()) as other:
        ports = [port for pair in islice(zip(one, other, strict=True), 120) for port in pair]
    assert len(set(ports)) == 240


def test_leaving_ends_grandchildren_too(tmp_path):
    with Processes(tmp_path) as processes:
        shell = processes.program("sh", "-c", "sleep 600 & wait")
        (grandchild,) = wait_until(lambda: descendants(shell.popen.pid))
    wait_until(lambda: not is_running(grandchild))


def test_a_server_that_does_not_come_up_in_time_is_ended(processes, monkeypatch):
    def time_out(_):
        raise TimeoutError

    before = descendants(os.getpid())
    monkeypatch.setattr("tests.support.processes.accepts_connections", time_out)
    with pytest.raises(TimeoutError):
        processes.server()
    assert set(descendants(os.getpid())) <= set(before)


# The second process is as hard to find as one can be: an orphan in a session of its own, with an
# empty environment, that ignores SIGTERM.
STUCK_TEST = """
import os, signal, subprocess
from pathlib import Path
import pytest

@pytest.fixture
def stuck(processes):
    child = processes.program("sleep", "600").popen.pid
    script = "trap '' TERM INT; sleep 600 >/dev/null & echo $!"
    orphan = int(subprocess.check_output(["/bin/sh", "-c", script], env={}, start_new_session=True))
    written = Path(__file__).with_name("written")
    written.write_text(f"{os.getpid()} {child} {orphan}")
    written.rename(written.with_name("pids"))
    signal.pause()

def test_nothing(stuck):
    pass
"""


@pytest.mark.parametrize(
    ("workers", "target", "ending"),
    [
        (0, "pytest", signal.SIGINT),
        (0, "pytest", signal.SIGTERM),
        (0, "pytest", signal.SIGKILL),
        (0, "pytest", signal.SIGALRM),  # as pytest-timeout's timer sends
        (1, "pytest", signal.SIGKILL),
        (1, "worker", signal.SIGKILL),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_an_interrupted_run_leaves_no_process_behind(processes, tmp_path, workers, target, ending):
    (tmp_path / "test_stuck.py").write_text(STUCK_TEST)
    bystander = processes.program("sleep", "600")
    run = processes.program(
        *("env", "--default-signal=INT", sys.executable, "-m", "pytest", tmp_path),
        *("-p", "tests.conftest", "-p", "xdist.plugin", "-p", "pytest_timeout", "--timeout", 600),
        *("-n", workers, "--max-worker-restart", 0, "--basetemp", tmp_path / "inner"),
        env={"PYTHONPATH": str(CHECKOUT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
    )
    written = wait_until((tmp_path / "pids").read_text, 60, retry_on=FileNotFoundError)
    worker, *started = map(int, written.split())
    everything = [run.popen.pid, *descendants(run.popen.pid), *started]
    assert all(map(is_running, started))

    os.kill(worker if target == "worker" else run.popen.pid, ending)
    wait_until(lambda: not any(map(is_running, everything)), 60)
    assert is_running(bystander.popen.pid)
