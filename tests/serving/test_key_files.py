import pytest

from kvatlas import SetupError
from kvatlas_serving.key_files import KeyFile


def words(text):
    lines = dict(enumerate(text.splitlines(), 1))
    bad = {number: "not a word" for number, line in lines.items() if not line.isalpha()}
    return {line for number, line in lines.items() if number not in bad}, bad


@pytest.fixture
def path(tmp_path):
    (tmp_path / "keys").write_text("kept\nrevoked\n")
    return tmp_path / "keys"


def test_a_clean_edit_takes_effect_at_once(path):
    file = KeyFile(path, words)
    path.write_text("kept\n")
    file.reload()
    assert (file.keys, file.faults) == ({"kept"}, {})


@pytest.mark.parametrize(
    ("content", "keys", "line"), [("kept\nty po\n", {"kept"}, 2), ("", set(), 0), (None, set(), 0)]
)
def test_a_revocation_holds_whatever_else_is_wrong(path, caplog, content, keys, line):
    file = KeyFile(path, words)
    path.unlink() if content is None else path.write_text(content)
    for _ in range(3):
        file.reload()
    assert (file.keys, list(file.faults)) == (keys, [line])
    assert len(caplog.records) == 1


def test_a_file_that_is_caught_half_written_locks_nobody_out(path):
    file = KeyFile(path, words)
    for content in ("", "kept\nrevoked\n", "ke-"):
        path.write_text(content)
        file.reload()
        assert (file.keys, file.faults) == ({"kept", "revoked"}, {})


def test_a_faulty_file_is_refused_at_the_start(path):
    path.write_text("kept\nty po\n")
    with pytest.raises(SetupError, match="keys, line 2: not a word"):
        KeyFile(path, words)
