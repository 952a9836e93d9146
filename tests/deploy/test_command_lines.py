"""Every kvatlas command line and variable under deploy/, as the real CLI reads it."""

import os
import re
from pathlib import Path
from unittest import mock

import pytest

from kvatlas_cli.main import load_command
from tests.deploy import programs
from tests.deploy.programs import Program

SOURCES = {
    "compose": programs.compose_programs,
    "systemd": programs.unit_programs,
    "systemd-cluster": lambda: programs.unit_programs(cluster=True),
    **{e: lambda e=e: programs.pod_programs(programs.engine_manifest(e)) for e in programs.ENGINES},
    **{v: lambda v=v: programs.pod_programs(programs.chart(v)) for v in programs.VALUE_SETS},
}


def parse(program):
    """The flags' values. The CLI would pass over a misspelt variable, so that is checked here."""
    name, *arguments = program.arguments
    command = load_command(name)
    known = {option.envvar for option in command.params}
    known |= {word for o in command.params for word in re.findall(r"KVATLAS_\w+", o.help or "")}
    unread = {variable for variable in program.env if variable.startswith("KVATLAS_")} - known
    assert not unread, f"kvatlas {name} does not read {unread}"
    with mock.patch.dict(os.environ, program.env, clear=True):
        return command.make_context(name, arguments).params


@pytest.fixture(params=SOURCES)
def parsed(request):
    found = SOURCES[request.param]()
    assert found
    return [(program, parse(program)) for program in found]


def test_a_program_is_given_the_secrets_that_it_names_and_no_others(parsed, secrets):
    for program, flags in parsed:
        paths = {
            str(value)
            for flag, value in flags.items()
            if value and flag.endswith(("_file", "_ca", "_cert", "_key"))
        }
        assert paths == set(program.files)
        assert all((secrets / source).is_file() for source in program.files.values())


def test_all_programs_share_the_fleet_secret_unless_they_are_told_to_be_insecure(parsed):
    for program, flags in parsed:
        if not flags.get("insecure") or flags.get("token_file"):
            assert program.files[str(flags["key_secret_file"])] == "tokens/key-secret"


def test_a_program_with_a_store_keeps_it_on_a_volume(parsed):
    for program, flags in parsed:
        if "data_dir" in flags and not flags.get("etcd"):
            assert any(Path(flags["data_dir"]).is_relative_to(v) for v in program.writable)


def test_a_member_advertises_its_own_name_and_port(parsed):
    for program, flags in parsed:
        if flags.get("etcd"):
            assert flags["advertise"] == f"{program.host}:{flags['listen'].rpartition(':')[2]}"


def test_values_reach_the_server_as_they_were_written():
    flags = parse(programs.pod_programs(programs.chart("everything"))[-1])
    assert flags["etcd"] == "https://etcd-1:2379,https://etcd-2:2379"
    assert flags["etcd_prefix"] == "/a: b #c"
    assert (flags["max_index_mib"], flags["forget_after_s"]) == (2_000_000, 60)
    assert flags["log_level"] == "debug"


def test_spaces_separate_several_engines_in_a_variable():
    env = {"KVATLAS_ENGINE_URL": "http://a:1 http://b:2"}
    flags = parse(Program("host", ["agent"], env, {}, []))
    assert list(flags["engine_url"]) == ["http://a:1", "http://b:2"]


def test_the_check_refuses_an_unknown_flag_or_variable():
    with pytest.raises(Exception, match="No such option"):
        parse(Program("host", ["server", "--port=1"], {}, {}, []))
    with pytest.raises(AssertionError, match="KVATLAS_PORT"):
        parse(Program("host", ["server"], {"KVATLAS_PORT": "1"}, {}, []))
