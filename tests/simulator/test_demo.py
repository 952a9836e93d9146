import contextlib
import itertools
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from kvatlas_sim.demo.traffic import conversations
from tests.support.engines import fetch
from tests.support.processes import KVATLAS, run_kvatlas, wait_until


class Demo:
    """In a process group and a temporary folder of its own, where leftovers would show."""

    def __init__(self, folder, *flags):
        self.scratch = folder / "scratch"
        self.scratch.mkdir()
        self._log = folder / "demo.log"
        # The demo's own server would refuse to start if it inherited this.
        env = os.environ | {"TMPDIR": str(self.scratch), "KVATLAS_LOG_LEVEL": "unheard-of"}
        with self._log.open("w") as log:
            self.popen = subprocess.Popen(
                [*KVATLAS, "demo", *flags], stdout=log, stderr=log, env=env, process_group=0
            )

    @property
    def output(self):
        return self._log.read_text()

    def children(self):
        pid = self.popen.pid
        return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))

    def wait_for_clean_exit(self):
        status = self.popen.wait(100)
        with pytest.raises(ProcessLookupError):
            os.killpg(self.popen.pid, 0)
        assert list(self.scratch.iterdir()) == []
        assert "Traceback" not in self.output
        return status

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()
        print(self.output)


def test_kvatlas_hits_more_than_round_robin_on_the_same_traffic(tmp_path):
    def row(label):
        cells = re.search(rf"{label} +(\S+) +(\S+)", demo.output).groups()
        return [float(cell.strip("%").replace(",", "")) for cell in cells]

    with Demo(tmp_path) as demo:
        assert demo.wait_for_clean_exit() == 0
    assert "SIMULATED" in demo.output
    assert "Time to first token" in demo.output
    ours, theirs = row("Prompt tokens")
    assert ours == theirs
    ours, theirs = row("Hit rate")
    assert ours > theirs + 10
    assert row("Busiest node's share")[0] < 75


def test_serve_names_a_working_page_and_commands_and_survives_an_invalidation(tmp_path):
    with Demo(tmp_path, "--serve") as demo:
        command = wait_until(lambda: re.search(r"kvatlas (status --server \S+)\n", demo.output), 90)
        assert fetch(re.search(r"http://\S+", demo.output)[0])[0] == 200
        assert "engine-4" in run_kvatlas(*command[1].split()).stdout
        wait_until(lambda: re.search(r"version move .*\n", demo.output))
        invalidate, move = re.findall(r"kvatlas (version .*)", demo.output)

        def status():
            return run_kvatlas(*command[1].split()).stdout

        def requests():
            return re.search(r"requests +\S+ +(\S+)", status())[1]

        assert run_kvatlas(*invalidate.split()).returncode == 0
        wait_until(lambda: "refused_requests" in status(), 60)
        assert status().startswith("Outage in demo: The pool cannot serve: 4 stale (version ")
        before = requests()
        assert run_kvatlas(*move.split()).returncode == 0
        wait_until(lambda: requests() != before, 60)
        demo.popen.terminate()
        assert demo.wait_for_clean_exit() == 0


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds children through /proc")
class TestWhileStarting:
    def test_ctrl_c_leaves_nothing_behind(self, tmp_path):
        with Demo(tmp_path) as demo:
            wait_until(demo.children, 60)
            os.killpg(demo.popen.pid, signal.SIGINT)
            assert demo.wait_for_clean_exit() == 1
        assert "Error" not in demo.output

    def test_a_child_that_fails_is_named_and_the_rest_are_ended(self, tmp_path):
        with Demo(tmp_path) as demo:
            os.kill(wait_until(demo.children, 60)[0], signal.SIGKILL)
            assert demo.wait_for_clean_exit() == 1
        assert "Error: the demo's server ended with signal 9" in demo.output


def test_a_seed_fixes_the_traffic():
    def first_few(seed):
        return list(itertools.islice(conversations(seed), 5))

    assert first_few(1) == first_few(1) != first_few(2)
