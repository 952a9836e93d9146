"""TLS on the routers' HTTP ports, and towards engines."""

import json
import ssl
import urllib.request

import pytest
import trustme

from tests.gateway.rig import Caller, new_text, user
from tests.support.engines import SimulatedEngine
from tests.support.processes import free_address, free_port, wait_until


class Authority:
    def __init__(self, folder):
        self.ca, self.path = trustme.CA(), folder / f"ca-{free_port()}.pem"
        self.ca.cert_pem.write_to_path(self.path)

    def issue(self, path):
        """The key and the certificate, in one file."""
        self.ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)
        return path

    def fetch(self, url, body=None, identity=None):
        context = ssl.create_default_context(cafile=self.path)
        if identity:
            context.load_cert_chain(identity)
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        data = body and json.dumps(body).encode()
        with urllib.request.build_opener(*handlers).open(url, data, timeout=30) as reply:
            return reply.read().decode()


@pytest.mark.parametrize("command", ["gateway", "picker"])
def test_the_monitoring_port_takes_up_a_renewed_certificate(processes, fleet, command):
    old, new, http = Authority(processes.folder), Authority(processes.folder), free_address()
    pem = old.issue(processes.folder / "own.pem")
    flags = ["--server", fleet.server.address, "--listen", free_address(), "--http", http]
    processes.kvatlas(command, *flags, "--http-cert", pem, "--http-key", pem)
    wait_until(lambda: "in_flight" in old.fetch(f"https://{http}/metrics"), 60, OSError)
    new.issue(pem)
    wait_until(lambda: new.fetch(f"https://{http}/readyz"), retry_on=OSError)


def test_callers_can_be_made_to_show_a_certificate(processes, fleet):
    authority, address = Authority(processes.folder), free_address()
    pem, body = authority.issue(processes.folder / "own.pem"), {"model": "sim"}
    tls = ["--listen-cert", pem, "--listen-key", pem, "--listen-client-ca", authority.path]
    processes.kvatlas("gateway", "--server", fleet.server.address, "--listen", address, *tls)
    url, body = f"https://{address}/v1/chat/completions", body | {"messages": user("hi")}
    wait_until(lambda: "choices" in authority.fetch(url, body, pem), 60, OSError)
    with pytest.raises(OSError):
        authority.fetch(url, body)


@pytest.fixture
def engine_behind_mutual_tls(processes):
    authority, port = Authority(processes.folder), free_port()
    pem = authority.issue(processes.folder / "own.pem")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority.path)
    context.load_cert_chain(pem)
    context.verify_mode = ssl.CERT_REQUIRED
    with SimulatedEngine() as engine:
        engine.also_listen(port, context)
        flags = ["--engine-ca", authority.path, "--engine-cert", pem, "--engine-key", pem]
        yield ["--engine-url", f"https://127.0.0.1:{port}", *flags]


def test_an_engine_is_reached_with_a_private_authority_and_a_client_certificate(
    processes, engine_behind_mutual_tls
):
    caller, text = Caller(free_address()), new_text()
    state = {"XDG_STATE_HOME": str(processes.folder)}
    processes.kvatlas("gateway", "--listen", caller.address, *engine_behind_mutual_tls, env=state)
    caller.wait_until_ready()
    wait_until(lambda: caller.layer(text) == "prefix")
    assert caller.metric("tokenize_failures_total") == 0
