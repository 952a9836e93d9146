import json
import socket
import ssl
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import grpc
import pytest
import trustme
from google.protobuf.descriptor_pool import Default

import kvatlas_server.app  # noqa: F401  # for every service's descriptor
from kvatlas import (
    Client,
    Credentials,
    NotFoundError,
    PermissionDeniedError,
    SetupError,
    UnauthenticatedError,
    UnavailableError,
)
from kvatlas.transport.credentials import call_metadata, channel_credentials
from kvatlas.transport.protocol import PROTOCOL_HEADER
from kvatlas_proto.v1.router_pb2 import RouteRequest
from kvatlas_proto.v1.router_pb2_grpc import RouterStub
from kvatlas_server.api.access import Access, AccessRole
from kvatlas_server.api.listen import SERVICES
from tests.support.cluster import Cluster
from tests.support.engines import fetch
from tests.support.nodes import MODEL, Nodes, cached, prompt
from tests.support.processes import free_address, run_kvatlas, wait_until

TOKENS = {role: f"{role}-4f9a" for role in ("agent", "router", "viewer", "admin")}
ENV = {f"KVATLAS_{role.upper()}_TOKEN": token for role, token in TOKENS.items()}


def roles_for(method):
    if method.name == "ListNodes":
        return {"router", "viewer", "admin"}
    if method.name == "RankNodes":
        return {"agent"}
    reads = (
        "Status.GetStatus",
        "Status.GetHistory",
        "Status.ListRequests",
        "Admin.ListVersions",
        "Admin.GetPoolSettings",
        "Admin.ExportConfig",
        "Admin.Rank",
    )
    if method.full_name.endswith(reads):
        return {"viewer", "admin"}
    return {{"Router": "router", "Uplink": "agent"}.get(method.containing_service.name, "admin")}


def status_of(channel, method, token):
    path = f"/{method.containing_service.full_name}/{method.name}"
    metadata = [("authorization", f"Bearer {token}")] if token else []
    metadata.append(PROTOCOL_HEADER)
    try:
        list(channel.stream_stream(path)(iter([b""]), metadata=metadata, timeout=30))
    except grpc.RpcError as failure:
        return failure.code().name
    return "OK"


def write_certificates(folder, authority):
    """One certificate for both ends; returns the files as Credentials' fields."""
    files = {name: folder / f"{name}.pem" for name in ("tls_ca", "tls_cert", "tls_key")}
    folder.mkdir(exist_ok=True)
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(files["tls_ca"])
    certificate.cert_chain_pems[0].write_to_path(files["tls_cert"])
    certificate.private_key_pem.write_to_path(files["tls_key"])
    return files


def as_flags(files):
    return [word for name, file in files.items() for word in (f"--{name}".replace("_", "-"), file)]


def reaches(address, **credentials):
    with Client(address, credentials=Credentials(**credentials)) as client:
        try:
            return client.nodes() is not None
        except (UnavailableError, UnauthenticatedError):
            return False


def test_each_role_is_refused_the_calls_of_the_others(processes):
    server = processes.server("--log-level", "debug", env=ENV)
    methods = [m for name in SERVICES for m in Default().FindServiceByName(name).methods]
    with grpc.insecure_channel(server.address) as channel:
        for method in methods:
            assert status_of(channel, method, None) == "UNAUTHENTICATED", method.name
            assert status_of(channel, method, "a guess") == "UNAUTHENTICATED", method.name
            for role, token in TOKENS.items():
                denied = status_of(channel, method, token) == "PERMISSION_DENIED"
                assert denied == (role not in roles_for(method)), (method.name, role)
    assert "4f9a" not in server.log


def test_client_with_the_wrong_token_gets_a_typed_error(processes):
    server = processes.server(env=ENV)
    for token, error in [(None, UnauthenticatedError), (TOKENS["agent"], PermissionDeniedError)]:
        with Client(server.address, credentials=Credentials(token=token)) as client:
            for _ in range(2):
                with pytest.raises(error, match="router role"):
                    client.place(MODEL, prompt(1))


def test_token_rotates_under_an_open_stream(processes, tmp_path):
    accepted, presented = tmp_path / "accepted", tmp_path / "presented"
    accepted.write_bytes(b"\xef\xbb\xbfold\r\n\r\n")
    presented.write_text("old\n")
    server = processes.server("--router-token-file", accepted)
    client = Client(server.address, timeout_s=30, credentials=Credentials(token_file=presented))
    with client:
        with pytest.raises(NotFoundError):
            client.overlap(MODEL, prompt(1))
        presented.write_text("new\n")
        accepted.write_text("new\n")
        wait_until(lambda: not reaches(server.address, token="old"))
        with pytest.raises(NotFoundError):
            client.overlap(MODEL, prompt(1))


def test_comment_in_a_token_file_is_not_a_token(tmp_path):
    file = tmp_path / "tokens"
    file.write_text("#routers\n  # rotated in May\nnew-4f9a\n")
    access = Access({"router": file})
    access.check("Bearer new-4f9a", AccessRole.ROUTER)
    with pytest.raises(UnauthenticatedError):
        access.check("Bearer #routers", AccessRole.ROUTER)
    assert call_metadata(Credentials(token_file=file)) == (("authorization", "Bearer new-4f9a"),)


@pytest.mark.parametrize("line", ["Router tokens", "old-4f9a  # for Mondays", "Bearer old-4f9a"])
def test_line_that_is_more_than_a_token_is_refused_and_not_shown(tmp_path, line):
    file = tmp_path / "tokens"
    file.write_text(f"new-4f9a\n\n{line}\n")
    with pytest.raises(SetupError, match="line 3") as refusal:
        Access({"router": file})
    assert line not in str(refusal.value)


def test_unreadable_file_of_one_role_does_not_hold_up_another(tmp_path):
    files = {role: tmp_path / role for role in TOKENS}
    for role, file in files.items():
        file.write_text(TOKENS[role])
    access = Access(files)
    files["agent"].unlink()
    files["admin"].write_text("new")
    access.reload()
    access.check("Bearer new", AccessRole.ADMIN)
    with pytest.raises(UnauthenticatedError):
        access.check(f"Bearer {TOKENS['admin']}", AccessRole.ADMIN)


@pytest.mark.parametrize(
    ("content", "bad_line"), [("kept\na typo\n", 2), ("", -1), ("# nobody\n", -1), (None, -1)]
)
def test_deleted_token_is_refused_whatever_else_is_wrong(processes, tmp_path, content, bad_line):
    def gauge_is(line):
        page = fetch(f"http://{server.http}/metrics")[1]
        return f'kvatlas_token_file_bad_line{{role="router"}} {line}.0' in page

    file = tmp_path / "tokens"
    file.write_text("kept\ndeleted\n")
    server = processes.server("--router-token-file", file)
    with grpc.insecure_channel(server.address) as channel:
        nothing, token = SimpleQueue(), [("authorization", "Bearer deleted")]
        idle = RouterStub(channel).Route(iter(nothing.get, None), metadata=token, timeout=20)
        next(idle)
        file.unlink() if content is None else file.write_text(content)
        with pytest.raises(grpc.RpcError, match="withdrawn"):
            next(idle)
        nothing.put(None)
    wait_until(lambda: gauge_is(bad_line))
    assert not reaches(server.address, token="deleted")
    assert not reaches(server.address)
    assert reaches(server.address, token="kept") == (bad_line == 2)
    file.write_text("kept\n")
    wait_until(lambda: gauge_is(0))
    assert reaches(server.address, token="kept")


def test_viewer_reads_through_any_server_and_changes_nothing(processes):
    cluster = Cluster(processes, 2, env=ENV)
    Nodes(processes, cluster.addresses[0], ["a"], env={"KVATLAS_TOKEN": TOKENS["agent"]})

    def run(server, *words):
        viewer = {"KVATLAS_TOKEN": TOKENS["viewer"]}
        return run_kvatlas(*words, "--server", server.address, env=viewer)

    def pools_on_page(server):
        viewer = {"Authorization": f"Bearer {TOKENS['viewer']}"}
        return json.loads(fetch(f"http://{server.http}/status.json", headers=viewer)[1])["pools"]

    for server in cluster.servers:
        wait_until(lambda server=server: pools_on_page(server))
    assert run(server, "status").returncode == 0
    assert run(server, "pool", "show", "--model", MODEL).returncode == 0
    assert "needs the admin role" in run(server, "node", "drain", "a").stderr


def test_caller_without_a_token_gets_nothing_inflated_or_parsed(processes):
    server = processes.server(env=ENV)
    with grpc.insecure_channel(server.address) as channel:
        for path in ("/kvatlas.v1.Router/Place", "/grpc.health.v1.Health/Check"):
            with pytest.raises(grpc.RpcError, match="'gzip' is disabled"):
                channel.unary_unary(path)(bytes(1 << 20), compression=grpc.Compression.Gzip)
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            channel.unary_unary("/kvatlas.v1.Router/Place")(b"\xff is no message")


def not_known_as_loopback():
    """The server takes 127.1 for another host's way in, yet nothing leaves loopback."""
    return free_address().replace("127.0.0.1", "127.1")


@pytest.mark.parametrize("own_certificate", [True, False])
def test_http_port_speaks_tls_and_demands_no_certificate(processes, tmp_path, own_certificate):
    files = write_certificates(tmp_path / "grpc", trustme.CA())
    flags, http = [*as_flags(files), "--tls-client-ca", files["tls_ca"]], not_known_as_loopback()
    if own_certificate:
        files, http = write_certificates(tmp_path / "http", trustme.CA()), free_address()
        flags += ["--http-cert", files["tls_cert"], "--http-key", files["tls_key"]]
    processes.server("--http", http, *flags, env=ENV)
    https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=files["tls_ca"]))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), https)

    def code(path, **headers):
        url = f"https://127.0.0.1:{http.split(':')[1]}{path}"
        try:
            reply = opener.open(urllib.request.Request(url, headers=headers), timeout=20)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status

    assert (code("/healthz"), code("/")) == (200, 401)
    assert code("/", Authorization=f"Bearer {TOKENS['viewer']}") == 200


@pytest.mark.parametrize(
    ("flag", "remedy"), [("--listen", "--tls-cert"), ("--http", "--http-cert")]
)
def test_tokens_beyond_loopback_need_tls(tmp_path, flag, remedy):
    ports = {"--listen": free_address(), "--http": free_address(), flag: not_known_as_loopback()}
    flags = [word for pair in ports.items() for word in pair]
    result = run_kvatlas("server", "--data-dir", tmp_path, *flags, env=ENV)
    assert result.returncode == 1
    assert f"unencrypted: set {remedy}" in result.stderr


def test_insecure_allows_tokens_without_tls(processes):
    server = processes.server("--http", not_known_as_loopback(), "--insecure", env=ENV)
    assert not reaches(server.address)
    assert reaches(server.address, token=TOKENS["viewer"])


def test_mutual_tls_admits_only_its_own_certificates_and_rotates(processes, tmp_path):
    ours = write_certificates(tmp_path / "ours", trustme.CA())
    theirs = write_certificates(tmp_path / "theirs", trustme.CA())
    server = processes.server(*as_flags(ours), "--tls-client-ca", ours["tls_ca"])
    assert reaches(server.address, **ours)
    assert not reaches(server.address)
    assert not reaches(server.address, tls_ca=ours["tls_ca"])
    assert not reaches(server.address, **theirs | {"tls_ca": ours["tls_ca"]})
    for name, file in ours.items():
        file.write_bytes(theirs[name].read_bytes())
    wait_until(lambda: reaches(server.address, **theirs))


def test_open_streams_outlive_a_rotation_and_half_of_one_changes_nothing(processes, tmp_path):
    authority = trustme.CA()
    files = write_certificates(tmp_path / "tls", authority)
    server = processes.server(*as_flags(files))
    with grpc.secure_channel(server.address, channel_credentials(Credentials(**files))) as channel:
        pings = SimpleQueue()
        stream = RouterStub(channel).Route(iter(pings.get, None), timeout=60)
        next(stream)
        authority.issue_cert("127.0.0.1").private_key_pem.write_to_path(files["tls_key"])
        wait_until(lambda: "keeping the old certificate" in server.log)
        assert reaches(server.address, tls_ca=files["tls_ca"])
        write_certificates(tmp_path / "tls", authority)
        wait_until(lambda: "get the new certificate" in server.log)
        pings.put(RouteRequest(ping=True))
        next(stream)
        second = run_kvatlas("server", "--listen", server.address, *as_flags(files))
        assert "Address already in use" in second.stderr
        assert server.stop() == 0
        pings.put(None)


def test_tls_handshakes_that_overlap_all_succeed(processes, tmp_path):
    files = write_certificates(tmp_path / "tls", trustme.CA())
    server = processes.server(*as_flags(files))
    context = ssl.create_default_context(cafile=files["tls_ca"])
    context.set_alpn_protocols(["h2"])
    host, port = server.address.split(":")

    def shake_hands(_):
        with (
            socket.create_connection((host, int(port)), timeout=10) as plain,
            context.wrap_socket(plain, server_hostname=host) as secure,
        ):
            return secure.selected_alpn_protocol()

    with ThreadPoolExecutor(16) as callers:
        assert set(callers.map(shake_hands, range(400))) == {"h2"}


def test_cluster_works_with_tokens_and_mutual_tls(processes, tmp_path):
    files = write_certificates(tmp_path / "tls", trustme.CA())
    flags = as_flags(files)
    cluster = Cluster(processes, 2, [*flags, "--tls-client-ca", files["tls_ca"]], ENV)
    seed = cluster.addresses[0]
    nodes = Nodes(processes, seed, ["a"], *flags, env={"KVATLAS_TOKEN": TOKENS["agent"]})
    nodes.store("a", prompt(1))
    credentials = Credentials(token=TOKENS["router"], **files)
    client = processes.closing(Client(seed, timeout_s=30, credentials=credentials))
    nodes.settle(client)
    wait_until(lambda: cached(client, prompt(1)) == {"a": 128})
    admin = {"KVATLAS_TOKEN": TOKENS["admin"]}
    result = run_kvatlas("node", "drain", "a", "--server", seed, *flags, env=admin)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("flag", ["--listen", "--http"])
def test_listening_beyond_loopback_needs_credentials(tmp_path, flag):
    ports = {"--listen": free_address(), "--http": free_address()}
    ports[flag] = ports[flag].replace("127.0.0.1", "0.0.0.0")
    flags = [word for pair in ports.items() for word in pair]
    result = run_kvatlas("server", "--data-dir", tmp_path, *flags)
    assert result.returncode == 1
    assert f"{flag} 0.0.0.0" in result.stderr
    assert "--insecure" in result.stderr
