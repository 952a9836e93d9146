import pytest

from tests.deploy.programs import DEPLOY, output, run, tool

SCRIPT = DEPLOY / "make-secrets.sh"


def test_only_the_owner_can_enter_the_folder(secrets):
    assert secrets.stat().st_mode & 0o077 == 0


def test_no_two_tokens_are_alike(secrets):
    tokens = [path.read_text().split()[-1] for path in (secrets / "tokens").iterdir()]
    assert len(set(tokens)) == 7 and all(len(token) == 64 for token in tokens)


def test_a_callers_certificate_passes_for_neither_a_server_nor_a_client_of_etcd(secrets):
    def passes(authority, purpose):
        flags = ["-CAfile", secrets / authority / "ca.crt", "-purpose", purpose, "-x509_strict"]
        return run("openssl", "verify", *flags, secrets / "client-tls" / "tls.crt").returncode == 0

    assert passes("server-tls", "sslclient")
    assert not passes("server-tls", "sslserver") and not passes("etcd-tls", "sslclient")


def test_the_servers_name_can_be_chosen(tmp_path):
    openssl, folder = tool("openssl"), tmp_path / "with space"
    output(SCRIPT, f"{folder}/", "atlas.example")
    assert "DNS:atlas.example" in output(
        openssl, "x509", "-text", "-in", folder / "server-tls/tls.crt"
    )


def test_secrets_in_use_are_not_overwritten(secrets):
    before = (secrets / "tokens" / "key-secret").read_text()
    ended = run(SCRIPT, secrets)
    assert ended.returncode == 1 and "exists" in ended.stderr
    assert (secrets / "tokens" / "key-secret").read_text() == before


@pytest.mark.parametrize("arguments", [[], ["--help"], ["made", "a,IP:127.0.0.1"]])
def test_bad_arguments_make_nothing(arguments, tmp_path):
    ended = run(SCRIPT, *arguments, cwd=tmp_path)
    assert ended.returncode == 1 and ended.stderr.startswith("Error: ")
    assert not any(tmp_path.iterdir())
