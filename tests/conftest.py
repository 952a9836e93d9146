import pytest
from hypothesis import settings

from tests.support.processes import Processes

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def processes(tmp_path):
    """Ends whatever the test started, and shows its logs if the test failed."""
    with Processes(tmp_path) as started:
        yield started
        crashed = started.tracebacks()
    assert not crashed, crashed
