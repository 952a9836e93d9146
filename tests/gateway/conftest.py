import pytest

from tests.gateway.rig import SECRET, Gateway
from tests.support.engines import Fleet
from tests.support.processes import Processes


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Shared by a file's tests. One that breaks something starts a fleet of its own."""
    with (
        Processes(tmp_path_factory.mktemp("fleet")) as processes,
        Fleet(processes, 2, secret=SECRET, adapters=("poet",), decode_s_per_token=0.001) as started,
    ):
        yield started
        assert not processes.tracebacks()


@pytest.fixture(scope="module")
def gateway(fleet):
    with Gateway(fleet, max_body_mib=1) as started:
        yield started


@pytest.fixture(autouse=True)
def no_unhandled_errors(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if record.exc_info]
