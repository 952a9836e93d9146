"""The last release's policy, on today's simulated engines."""

import importlib
import re
import subprocess
import sys
import tarfile
from functools import cache
from io import BytesIO
from pathlib import Path

from kvatlas_core.fleet.request import Request
from kvatlas_sim.router import SimulatedRouter

COMMIT = "dcb223d"
CHECKOUT = Path(__file__).parents[2]
FOLDER = CHECKOUT / "build" / f"core-{COMMIT}"


def build():
    """Its core, under another name, so that it can be imported beside today's."""
    if (FOLDER / "built").exists():
        return
    archive = subprocess.check_output(
        ["git", "archive", f"{COMMIT}:core/kvatlas_core"], cwd=CHECKOUT
    )
    with tarfile.open(fileobj=BytesIO(archive)) as files:
        files.extractall(FOLDER / "released_core", filter="data")
    for source in (FOLDER / "released_core").glob("*.p*"):
        source.write_text(re.sub(r"\bkvatlas_core\b", "released_core", source.read_text()))
    directives = "language_level=3,boundscheck=False,wraparound=False,cdivision=True"
    command = [sys.executable, "-m", "Cython.Build.Cythonize", "-qi", "-X", directives]
    subprocess.run([*command, "released_core/*.pyx"], cwd=FOLDER, check=True, capture_output=True)
    (FOLDER / "built").touch()


@cache
def _pool_class():
    sys.path.append(str(FOLDER))
    return importlib.import_module("released_core.pool").Pool


class ReleasedRouter(SimulatedRouter):
    def __init__(self, block_size):
        self.pool, self.queued = _pool_class()(block_size), {}

    def arrive(self, run, now):
        request = Request(run.job.keys, run.job.tokens, booking_id=str(run.number))
        yield run, self.pool.place(request, self.pool.fleet.match(request), now).chosen.node
