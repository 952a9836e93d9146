import contextlib
import resource

import pytest
from rocksdict import Options, Rdict

from kvatlas import SetupError, UnavailableError
from kvatlas_proto.v1.registry_pb2 import Registry
from kvatlas_server.registry.format import decode, encode
from kvatlas_server.registry.rocksdb import LocalRegistry


def invalidate(registry):
    registry.pools["m"].invalidated_versions["v1"] = registry.revision


async def stored_registry(folder):
    store = LocalRegistry(folder)
    registry = await store.update(invalidate)
    store.close()
    return registry


async def test_change_survives_reopening(tmp_path):
    registry = await stored_registry(tmp_path)
    assert LocalRegistry(tmp_path).registry == registry
    assert registry.pools["m"].invalidated_versions["v1"] == registry.revision == 2


def test_format_1_stays_readable():
    stored = bytes.fromhex(
        "6b7661746c617320726567697374727920310a9f7d4be30907000000"
        "0000000010021a140a016d120f0a0208041a060a027631100232016e"
    )
    pool = {"invalidated_versions": {"v1": 2}, "drained_nodes": ["n"], "settings": {"shards": 4}}
    assert decode(stored, "here") == Registry(id=7, revision=2, pools={"m": pool})


def test_locked_store_names_the_cause(tmp_path):
    store = LocalRegistry(tmp_path)
    with pytest.raises(SetupError, match="in use by another server"):
        LocalRegistry(tmp_path)
    store.close()


def test_newer_format_is_refused(tmp_path):
    database = Rdict(str(tmp_path / "registry"), Options(raw_mode=True))
    database[b"registry"] = encode(Registry(id=1)).replace(b"registry 2", b"registry 3")
    database.close()
    with pytest.raises(SetupError, match=r"format 3.*newer kvatlas"):
        LocalRegistry(tmp_path)


@pytest.mark.parametrize("files", ["*.sst", "MANIFEST-*", "CURRENT", "*.log"])
@pytest.mark.parametrize("damage", ["cut", "emptied", "deleted"])
async def test_damage_never_undoes_a_change(tmp_path, files, damage):
    registry = await stored_registry(tmp_path)
    for file in (tmp_path / "registry").glob(files):
        file.write_bytes(file.read_bytes()[: -10 if damage == "cut" else 0])
        if damage == "deleted":
            file.unlink()
    try:
        outcome = LocalRegistry(tmp_path).registry
    except SetupError as error:
        outcome = "damaged" if "is damaged" in str(error) else error
    assert outcome in (registry, "damaged")


@contextlib.contextmanager
def no_file_grows_past(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("room", ["none", "for a table, not for the manifest"])
@pytest.mark.parametrize("then", ["restart", "another change"])
async def test_a_change_that_the_disk_refused_never_applies_and_the_next_does(tmp_path, room, then):
    store = LocalRegistry(tmp_path)
    for _ in range(40):
        registry = await store.update(invalidate)
    (manifest,) = (tmp_path / "registry").glob("MANIFEST-*")
    size = 0 if room == "none" else 2_000
    assert manifest.stat().st_size > size
    with no_file_grows_past(size), pytest.raises(UnavailableError):
        await store.update(lambda r: r.pools["m"].drained_nodes.append("refused"))
    if then == "another change":
        registry = await store.update(invalidate)
    store.close()
    assert LocalRegistry(tmp_path).registry == registry
    assert not registry.pools["m"].drained_nodes
