"""`kvatlas config`, and its file."""

import pytest

from kvatlas import InvalidRequestError
from kvatlas_cli.config_file import from_yaml
from tests.support.engines import Fleet
from tests.support.processes import run_kvatlas

FILE = """\
format: 1
pools:
  llamá:
    settings:
      admission: off
      shards: 2
      max_share: 5e-1
      weights: {decode: 2}
      zone_latencies:
        - {zone: east, other_zone: no, ms: 12}
    serving_versions: [1.10, 2026-01-01]
    version_shares: {1.10: 0.1}
    invalidated_versions: [v0]
    drained_nodes: ["gpu-3:8000"]
"""


def config(server, *arguments, stdin=None):
    return run_kvatlas("config", *arguments, "--server", server.address, stdin=stdin)


def test_an_export_applied_to_an_empty_server_exports_the_same(processes):
    with Fleet(processes, 1, agent_flags=["--model-version", "1.10", "--node", "a"]) as fleet:
        for command in (
            "pool set --admission off --weight decode=0.3 --zone-latency b,a=1.5 --model sim",
            "pool set --shards 4 --model a/later-model",
            "version serve 1.10 v2 --share v2=10% --model sim",
            "version invalidate v0 --model sim",
            "node drain a",
        ):
            assert run_kvatlas(*command.split(), "--server", fleet.server.address).returncode == 0
        exported, empty = config(fleet.server, "export").stdout, processes.server()
    assert all(
        word in exported for word in ("'off'", "'1.10'", "v2: 0.1", "- v0", "- a", "ms: 1.5")
    )

    tried = config(empty, "apply", "-", "--dry-run", stdin=exported).stdout
    assert "+      shards: 4" in tried and "dry run" in tried
    assert config(empty, "export").stdout == "format: 1\npools: {}\n"
    assert "registry revision 2" in config(empty, "apply", "-", stdin=exported).stdout
    assert config(empty, "export").stdout == exported
    assert config(empty, "apply", "-", stdin=exported).stdout == "Nothing to change.\n"

    reset = config(empty, "apply", "-", stdin="pools: {sim: {}}").stdout
    for kept in ("left as they are: a/later-model", "Still drained in sim", "never lifted: v0"):
        assert kept in reset
    assert "admission" not in config(empty, "export").stdout
    config(empty, "apply", "-", stdin="pools: {sim: {drained_nodes: []}}")
    assert "drained_nodes" not in config(empty, "export").stdout


@pytest.mark.parametrize(
    ("pool", "complaint"),
    [
        ("z: {settings: {max_share: 7}}", "in the pool 'z', max_share is 7"),
        ("z: {version_shares: {v1: 0.5}}", "is no serving version"),
        ("sim: {serving_versions: [v9]}", "no node runs 'v9'"),
        ("sim: {invalidated_versions: [default]}", "none of 'sim' would serve"),
        ("alias: {}", "another name of the pool 'sim'"),
    ],
)
def test_one_bad_pool_keeps_all_from_being_applied(processes, pool, complaint):
    with Fleet(processes, 1, aliases=("alias",)) as fleet:
        text = f"pools:\n  a: {{settings: {{shards: 2}}}}\n  {pool}"
        ended = config(fleet.server, "apply", "-", stdin=text)
        assert ended.returncode == 1 and complaint in ended.stderr
        assert "pools: {}" in config(fleet.server, "export").stdout


def test_names_and_words_stay_as_they_are_written():
    pool = from_yaml(FILE.encode(), "f").config.pools["llamá"]
    assert list(pool.serving_versions) == ["1.10", "2026-01-01"]
    assert (pool.settings.admission, pool.settings.zone_latencies[0].other_zone) == ("off", "no")
    assert (pool.settings.max_share, dict(pool.version_shares)) == (0.5, {"1.10": 0.1})


@pytest.mark.parametrize(
    "saved",
    [
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("\n", "\r\n").encode(),
        FILE.replace("\n", "  # why\n\n").encode(),
        FILE.replace("0.1}", "10%}").encode(),
        f"---\n{FILE}...\n".encode(),
        FILE.replace("shards: 2", "<<: [&a {shards: '2'}, *a, {shards: 3}]").encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(saved):
    assert from_yaml(saved, "f") == from_yaml(FILE.encode(), "f")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("shards", "shard", "f, line 6: unknown key 'shard'; there are shards, "),
        ("decode", "decod", "line 8: unknown key 'decod'"),
        ("ms:", "s:", "line 10: unknown key 's'"),
        ("pools", "pool", "line 2: unknown key 'pool'"),
        ("shards: 2", "admission: fair", "line 6: the key 'admission' is there twice"),
        ("shards: 2", "shards: 2.5", "line 6: expected a whole number"),
        ("shards: 2", "shards: -1", "line 6: expected a whole number"),
        ("shards: 2", "shards:", "line 6: expected a whole number"),
        ("5e-1", "0,5", "line 7: expected a number, not '0,5'"),
        ("[v0]", "v0", "line 13: expected a list"),
        ("      shards", "\tshards", "line 6"),
        ("format: 1", "format: 2", "line 1: this release reads only format 1"),
        ("pools:", "---\npools:", "single document"),
        (FILE, "", "f: it is empty"),
        (FILE, "pools: &a {<<: *a}", "nested too deeply"),
    ],
)
def test_a_mistake_is_named_with_its_line(old, new, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        from_yaml(FILE.replace(old, new).encode(), "f")


def test_text_in_another_encoding_is_refused():
    with pytest.raises(InvalidRequestError, match="not text in UTF-8"):
        from_yaml(FILE.encode("cp1252"), "f")
