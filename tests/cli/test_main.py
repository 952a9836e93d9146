import pytest

from kvatlas import InvalidRequestError
from kvatlas_cli.explain import parse_token_ids
from kvatlas_cli.main import SUBCOMMANDS, load_command
from tests.support.processes import free_address, run_kvatlas


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_every_subcommand_has_help(name, capsys):
    load_command(name).main(["--help"], prog_name=name, standalone_mode=False)
    assert capsys.readouterr().out.startswith(f"Usage: {name}")


def test_flags_are_read_from_the_environment_and_errors_are_one_line():
    address = free_address()
    result = run_kvatlas("version", "list", env={"KVATLAS_SERVER": address})
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"Error: {address} is unavailable")


def test_argument_that_is_not_text_is_named():
    result = run_kvatlas("node", "drain", "\udcff", "--server", free_address())
    assert result.stderr == "Error: the argument b'\\xff' is not valid UTF-8\n"


def test_unknown_command_lists_the_known_ones():
    result = run_kvatlas("serve")
    assert result.returncode == 2
    assert all(name in result.stderr for name in SUBCOMMANDS)


@pytest.mark.parametrize(
    "content",
    [
        b"[1, 20, 300]",
        b'\xef\xbb\xbf{"count": 3, "tokens": [1, 20, 300]}\r\n',
        "[1, 20, 300]".encode("utf-16"),
        "\ufeff1 20 300".encode("utf-16-be"),
        b"1 20\r\n300\n",
        b"1,20,300,",
        b'"1","20","300"',
        b'{"input_ids": [1, 20, 300]}',
    ],
)
def test_tokens_are_read_however_they_were_saved(content):
    assert parse_token_ids(content) == [1, 20, 300]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"Hello there", "/tokenize"),
        (b"[1, 2", "not valid JSON"),
        (b"", "no token ids"),
        (b"1;128 000", "'000' is not"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="deep"),
    ],
)
def test_file_without_tokens_names_the_cause(content, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        parse_token_ids(content)
