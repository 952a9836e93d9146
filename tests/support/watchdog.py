"""Ends every process that a test run started, however the run ends.

A run marks itself, and all that it starts inherits the mark. A watchdog in a session of its own
outlives the run, even a SIGKILL of it, and then kills whatever has the mark.

The mark is the value of a resource limit that Linux ignores. A process group would miss a child
that starts its own session. An environment variable would miss one that is given another
environment, or that overwrites it to set its title, as engines' workers and Chromium do.
"""

import contextlib
import os
import resource
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

_RLIMIT_LOCKS = 10
_PIDS = 2**22  # A mark is a random multiple of this, plus the id of the process that made it.
_LOWEST_MARK = 2**60


@contextlib.contextmanager
def no_process_left():
    """Kills all that is started inside the block, on leaving it or when this process dies."""
    limits = inherited, hard = resource.getrlimit(_RLIMIT_LOCKS)
    mark = _LOWEST_MARK + secrets.randbits(32) * _PIDS + os.getpid()
    # An xdist worker inherits its controller's mark, and must also end when that one dies.
    owners = [each % _PIDS for each in (mark, inherited) if each >= _LOWEST_MARK]
    watchdog = subprocess.Popen(
        [sys.executable, "-I", "-S", __file__, *map(str, [mark, *owners])],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    with watchdog.stdout:
        assert watchdog.stdout.readline(), "the watchdog did not start"
    resource.setrlimit(_RLIMIT_LOCKS, (mark, hard))
    try:
        yield
    finally:
        resource.setrlimit(_RLIMIT_LOCKS, limits)
        _kill_marked(mark)
        watchdog.kill()
        watchdog.wait()


def is_running(pid):
    """A process that has ended, but that its parent has yet to wait for, is not."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    except OSError:
        return False


def descendants(pid):
    children = []
    with contextlib.suppress(OSError):  # It may end meanwhile, and so may each of its threads.
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                children += map(int, (thread / "children").read_text().split())
    return [each for child in children for each in (child, *descendants(child))]


def kill_all(pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def _all_pids():
    return [int(each.name) for each in Path("/proc").iterdir() if each.name.isdigit()]


def _has_mark(pid, mark):
    try:
        return resource.prlimit(pid, _RLIMIT_LOCKS)[0] == mark and is_running(pid)
    except OSError:  # It has ended, or it is another user's.
        return False


def _kill_marked(mark):
    """Looks again until none is left, since one may start another just before it is killed."""
    while marked := [pid for pid in _all_pids() if _has_mark(pid, mark)]:
        kill_all(marked)
        time.sleep(0.01)


def _watch(mark, *owners):
    # Without an outer run's mark, so that its watchdog does not kill this one.
    hard = resource.getrlimit(_RLIMIT_LOCKS)[1]
    resource.setrlimit(_RLIMIT_LOCKS, (hard, hard))
    print("watching", flush=True)
    while all(map(is_running, owners)):
        time.sleep(0.1)
    _kill_marked(mark)


if __name__ == "__main__":
    _watch(*map(int, sys.argv[1:]))
