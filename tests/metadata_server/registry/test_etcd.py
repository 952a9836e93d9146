"""What kvatlas assumes of etcd, checked against a real one."""

import asyncio
import base64
import json
import shutil
import ssl
import urllib.error

import pytest
import trustme
from aiohttp import test_utils, web

from kvatlas import SetupError, UnavailableError
from kvatlas_server import config
from kvatlas_server.cluster.membership import Membership
from kvatlas_server.registry.etcd import EtcdRegistry
from kvatlas_server.registry.etcd_client import EtcdClient
from kvatlas_server.registry.views import Views
from kvatlas_server.serve import serve
from tests.support.cluster import Etcd
from tests.support.processes import free_address, wait_until


@pytest.fixture
def etcd(processes):
    return Etcd(processes)


@pytest.fixture
def settings(etcd):
    return config.Etcd(urls=[f"http://{free_address()}", etcd.url])  # the first one is dead


def drain(node):
    return lambda registry: registry.pools["m"].drained_nodes.append(node)


async def follower(processes, settings):
    views = Views()
    registry = processes.closing(EtcdRegistry(settings, views))
    await registry.refresh()
    registry.follow()
    return views, registry


def delete_every_key(etcd):
    etcd.fetch("/v3/kv/deleterange", json.dumps({"key": "AA==", "range_end": "AA=="}).encode())


async def nothing_to_catch_up():
    pass


async def until(condition):
    return await asyncio.to_thread(wait_until, condition)


async def test_writers_that_race_lose_no_change(processes, settings):
    writers = [(await follower(processes, settings))[1] for _ in range(4)]
    await asyncio.gather(*(writers[n % 4].update(drain(str(n))) for n in range(20)))
    views, _ = await follower(processes, settings)
    registry = views.current.registry
    assert sorted(map(int, registry.pools["m"].drained_nodes)) == list(range(20))
    assert registry.revision == 21


async def test_watch_survives_compaction_and_a_restart(processes, etcd, settings):
    views, _ = await follower(processes, settings)
    writer = EtcdRegistry(settings, Views())
    await writer.update(drain("a"))
    await writer.update(drain("b"))
    revision, _ = EtcdClient(settings).read_all()
    etcd.fetch("/v3/kv/compaction", json.dumps({"revision": revision}).encode())
    EtcdClient(config.Etcd(urls=[etcd.url])).wait_for_change(0)
    etcd.process.kill()
    with pytest.raises(UnavailableError, match="repeat it: etcd does not answer"):
        await writer.update(drain("lost"))
    etcd.process.start()
    etcd.wait_until_up()
    await writer.update(drain("c"))
    await until(lambda: views.current.registry.revision == 4)
    assert views.current.registry.pools["m"].drained_nodes == ["a", "b", "c"]


def grow(size):
    def change(registry):
        registry.forgotten_versions = bytes(size)

    return change


def history_reaches(etcd, revision):
    request = {"key": base64.b64encode(b"/neighbour").decode(), "revision": revision}
    try:
        return bool(etcd.fetch("/v3/kv/range", json.dumps(request).encode()))
    except urllib.error.HTTPError as error:
        with error:
            assert b"compacted" in error.read()
        return False


async def test_changes_never_fill_etcd_and_leave_its_recent_history(processes):
    etcd = Etcd(processes, "--quota-backend-bytes", 8 << 20)
    settings = config.Etcd(urls=[etcd.url])
    views, _ = await follower(processes, settings)
    for _ in range(30):  # 15 MB in all, through servers that come and go
        writer = EtcdRegistry(settings, Views())
        for _ in range(5):
            registry = await writer.update(grow(100_000))
        assert history_reaches(etcd, max(EtcdClient(settings).read_all()[0] - 3, 1))
    assert not history_reaches(etcd, 2)
    await until(lambda: views.current.registry == registry)


async def test_history_is_left_alone_while_our_part_of_it_is_small(etcd, settings):
    writer = EtcdRegistry(settings, Views())
    for _ in range(20):
        await writer.update(grow(100_000))
    assert history_reaches(etcd, 1)


async def test_etcd_that_someone_else_compacts_is_no_cause_for_complaint(processes, caplog):
    etcd = Etcd(processes, "--quota-backend-bytes", 8 << 20)
    settings = config.Etcd(urls=[etcd.url])
    writer = EtcdRegistry(settings, Views())
    for _ in range(8):
        await writer.update(grow(100_000))
        revision, _ = EtcdClient(settings).read_all()
        etcd.fetch("/v3/kv/compaction", json.dumps({"revision": revision}).encode())
    assert "compact" not in caplog.text


async def test_wiped_etcd_gets_the_registry_back_under_a_new_id(processes, etcd, settings):
    views, registry = await follower(processes, settings)
    before = await registry.update(drain("a"))
    etcd.process.kill()
    shutil.rmtree(etcd.data_dir)
    etcd.process.start()
    await until(lambda: views.current.registry.id != before.id)
    assert views.current.registry.pools == before.pools


async def test_member_that_starts_first_on_a_wiped_etcd_undoes_no_change(etcd, settings):
    views = Views()
    running = EtcdRegistry(settings, views)
    before = await running.update(drain("a"))
    delete_every_key(etcd)
    await EtcdRegistry(settings, Views()).refresh()
    await running.refresh()
    later = Views()
    await EtcdRegistry(settings, later).refresh()
    assert views.current.registry.pools == later.current.registry.pools == before.pools


async def test_member_joins_again_when_its_lease_has_run_out(processes, etcd, settings):
    views, _ = await follower(processes, settings)
    await Membership(settings, "other:1").join()
    member = Membership(settings, "this:1")
    await member.join()
    await until(lambda: len(views.current.members) == 2)
    await member.leave()
    await until(lambda: len(views.current.members) == 1)
    renewing = asyncio.create_task(member.keep_alive(nothing_to_catch_up))
    await until(lambda: "this:1" in [member.address for member in views.current.members])
    renewing.cancel()


async def test_members_stay_listed_while_they_rejoin_after_an_outage(
    processes, etcd, settings, caplog
):
    views, registry = await follower(processes, settings)
    await Membership(settings, "quick:1").join()
    slow = Membership(settings, "slow:1")
    await slow.join()
    await until(lambda: len(views.current.members) == 2)
    etcd.process.kill()
    await until(lambda: "going on with the last" in caplog.text)
    etcd.process.start()
    await asyncio.to_thread(etcd.wait_until_up)
    await slow.leave()
    await registry.refresh()
    assert [member.address for member in views.current.members] == ["quick:1", "slow:1"]


async def test_clusters_with_other_prefixes_do_not_meet(etcd):
    await Membership(config.Etcd(urls=[etcd.url], prefix="/kvatlas-b"), "b:1").join()
    assert EtcdClient(config.Etcd(urls=[etcd.url])).read_all()[1] == {}


async def test_registry_of_a_newer_format_is_refused(settings):
    EtcdClient(settings).put("registry", b"kvatlas registry 3\nwhatever", 0)
    with pytest.raises(SetupError, match="format 3"):
        await EtcdRegistry(settings, Views()).refresh()


def test_etcd_is_reached_over_mutual_tls(processes, tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    ca, cert, key = (tmp_path / name for name in ("ca", "cert", "key"))
    authority.cert_pem.write_to_path(ca)
    certificate.cert_chain_pems[0].write_to_path(cert)
    certificate.private_key_pem.write_to_path(key)
    context = ssl.create_default_context(cafile=ca)
    context.load_cert_chain(cert, key)
    flags = "--cert-file", cert, "--key-file", key, "--trusted-ca-file", ca, "--client-cert-auth"
    urls = [Etcd(processes, *flags, scheme="https", tls=context).url]
    assert EtcdClient(config.Etcd(urls=urls, ca=ca, cert=cert, key=key)).swap("k", b"v", 0)
    with pytest.raises(UnavailableError, match="certificate"):
        EtcdClient(config.Etcd(urls=urls)).read_all()


async def test_member_joins_again_when_its_key_is_deleted_under_a_live_lease(etcd, settings):
    member = Membership(settings, "this:1")
    await member.join()
    delete_every_key(etcd)
    renewing = asyncio.create_task(member.keep_alive(nothing_to_catch_up))
    await until(lambda: "members/this:1" in EtcdClient(settings).read_all()[1])
    renewing.cancel()


async def test_two_members_with_one_address_are_told_so(settings, caplog):
    first, second = Membership(settings, "this:1"), Membership(settings, "this:1")
    await first.join()
    await second.join()
    renewing = asyncio.create_task(first.keep_alive(nothing_to_catch_up))
    await until(lambda: "its own --advertise" in caplog.text)
    renewing.cancel()


def test_etcd_without_its_json_gateway_is_named_as_the_cause(processes):
    urls = [Etcd(processes, "--enable-grpc-gateway=false").url]
    with pytest.raises(UnavailableError, match="enable-grpc-gateway"):
        EtcdClient(config.Etcd(urls=urls)).read_all()


@pytest.mark.parametrize(
    "url", ["http://root:4f9a@127.0.0.1:1", "root:4f9a@127.0.0.1:1", "tcp://root:4f9a@127.0.0.1:x"]
)
def test_password_in_a_url_is_refused_and_not_shown(url):
    with pytest.raises(SetupError, match="password") as refusal:
        EtcdClient(config.Etcd(urls=[url]))
    assert "4f9a" not in str(refusal.value)


def test_prefix_that_spans_all_of_etcd_is_refused():
    with pytest.raises(SetupError, match="--etcd-prefix"):
        EtcdClient(config.Etcd(urls=[free_address()], prefix="/"))


async def test_endpoint_that_is_not_etcd_is_passed_over(etcd):
    async def reply(_):
        return web.json_response({"status": "ok"})

    app = web.Application()
    app.router.add_post("/{path:.*}", reply)
    async with test_utils.TestServer(app) as other:
        client = EtcdClient(config.Etcd(urls=[str(other.make_url("")), etcd.url]))
        assert await asyncio.to_thread(client.read_all) == (1, {})


async def test_member_stops_rather_than_serve_without_renewing(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(Membership, "_renew", lambda _: 1 / 0)
    monkeypatch.setattr("gc.freeze", lambda: None)
    member = config.ServerConfig(listen=free_address(), http=None, data_dir=tmp_path, etcd=settings)
    with pytest.raises(ZeroDivisionError):
        await asyncio.wait_for(serve(member, asyncio.Event()), 30)
