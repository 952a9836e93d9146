import contextlib

import pytest
from hypothesis import settings

from tests.support.processes import Processes
from tests.support.watchdog import no_process_left

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    stack = contextlib.ExitStack()
    stack.enter_context(no_process_left())
    config.add_cleanup(stack.close)


@pytest.fixture
def processes(tmp_path):
    """Ends whatever the test started, and shows its logs if the test failed."""
    with Processes(tmp_path) as started:
        yield started
        crashed = started.tracebacks()
    assert not crashed, crashed
