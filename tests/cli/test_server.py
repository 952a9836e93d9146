import pytest

from kvatlas import SetupError
from kvatlas_cli.main import load_command


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--etcd", ""], "--etcd names no endpoint"),
        (["--etcd-ca", "ca.pem"], "need --etcd"),
        (["--etcd-prefix", "/staging"], "need --etcd"),
        (["--tls-ca", "ca.pem"], "--tls-cert and --tls-key"),
        (["--http-cert", "cert.pem"], "--http-cert and --http-key"),
        (["--http", "off", "--http-cert", "cert.pem", "--http-key", "key.pem"], "--http is off"),
    ],
)
def test_flag_that_would_have_no_effect_is_refused(flags, cause, monkeypatch):
    monkeypatch.setattr("kvatlas_cli.server.run_daemon", lambda *_: None)
    with pytest.raises(SetupError, match=cause):
        load_command("server").main(flags, standalone_mode=False)
