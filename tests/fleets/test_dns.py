"""Agents that follow a name of a real DNS server, through the system's resolver."""

import signal
import socket

import pytest

from kvatlas import Client
from tests.deploy.programs import output, tool
from tests.gateway.rig import Caller
from tests.support.changing_fleets import ConstantLoad, restart_each, scale_and_roll, settle
from tests.support.listed_engines import ListedEngines
from tests.support.processes import free_address, wait_until

pytestmark = pytest.mark.fleets


@pytest.fixture
def resolver(tmp_path):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run `make test-fleets`"
    (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\noptions timeout:1\n")
    output("mount", "--bind", tmp_path / "resolv.conf", "/etc/resolv.conf")
    yield
    output("umount", "/etc/resolv.conf")


def test_no_request_fails_as_a_name_changes_or_its_server_restarts(processes, resolver):
    hosts, server = processes.folder / "hosts", processes.server()
    hosts.touch()
    flags = ["--no-daemon", "--no-resolv", "--no-hosts", "--local=/test/", "--conf-file=/dev/null"]
    dns = processes.program(tool("dnsmasq"), *flags, "--user=root", f"--addn-hosts={hosts}")
    wait_until(lambda: "started" in dns.log)

    def publish(engines):
        hosts.write_text("".join(f"{engine.settings.host} engines.test\n" for engine in engines))
        dns.popen.send_signal(signal.SIGHUP)

    client = processes.closing(Client(server.address, timeout_s=30))
    engines, caller = processes.closing(ListedEngines(publish, client)), Caller(free_address())
    engines.scale(2)
    flags = ["--server", server.address, "--discover", f"dns:engines.test:{engines.port}"]
    agents = [processes.kvatlas("agent", *flags, "--data-dir", processes.folder / n) for n in "ab"]
    processes.kvatlas("gateway", *flags[:2], "--listen", caller.address)
    caller.wait_until_ready()
    with ConstantLoad(caller) as load:
        scale_and_roll(engines, client, load)
        restart_each(agents, client, load)
        nodes = settle(client, load, 2)
        dns.kill()
        wait_until(lambda: all("so its engines stay" in agent.log for agent in agents))
        assert settle(client, load, 2) == nodes
        dns.start()
        wait_until(lambda: dns.log.count("started") > 1)
        engines.scale(3)
        settle(client, load, 3)
