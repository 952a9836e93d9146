import pytest

from tests.deploy.programs import DEPLOY, output, tool


@pytest.fixture(scope="session")
def secrets(tmp_path_factory):
    """The folder that make-secrets.sh makes."""
    tool("openssl")
    folder = tmp_path_factory.mktemp("deploy") / "secrets"
    output(DEPLOY / "make-secrets.sh", folder)
    return folder
