import pytest

from kvatlas import SetupError
from kvatlas_gateway.tenants import Tenants
from kvatlas_routing.errors import ApiError

KEY = "sk-0123456789abcdef"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_key_files_are_read_as_editors_save_them(tmp_path, encoding):
    path = tmp_path / "keys"
    path.write_bytes(f"# keys\r\n\r\n  cafe\u0301\t{KEY}  # new\r\n".encode(encoding))
    assert Tenants(path).identify({"authorization": f"bearer {KEY}"}).tenant == "caf\u00e9"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# none\n", "holds only comments"),
        (f"tenant key\na {KEY}", "line 1: a key is 16 or more"),
        (f"\n{KEY}", "line 2: expected a tenant"),
        (f"a, {KEY}", "line 1: expected a tenant"),
        (f'a "{KEY}"', "line 1: a key is"),
        (f"a {KEY}\nb {KEY}", "line 2: this key already belongs"),
        (f"a {KEY}\na {KEY} priority=1", "line 2: this key already belongs"),
        (f"a {KEY} 5", "line 1: only priority=N"),
        (f"a {KEY} priority=high", "line 1: only priority=N"),
    ],
)
def test_a_bad_key_file_is_refused_without_showing_a_key(tmp_path, text, words):
    (path := tmp_path / "keys").write_text(text)
    with pytest.raises(SetupError, match=words) as raised:
        Tenants(path)
    assert KEY not in str(raised.value)


def test_a_key_that_two_lines_dispute_belongs_to_neither(tmp_path):
    (path := tmp_path / "keys").write_text(f"a {KEY}")
    tenants = Tenants(path)
    path.write_text(f"a {KEY}\nb {KEY}")
    tenants.reload()
    tenants.reload()
    with pytest.raises(ApiError):
        tenants.identify({"x-api-key": KEY})
    assert tenants.bad_line() == 2


def test_only_a_bearer_token_or_an_api_key_header_identifies(tmp_path):
    (path := tmp_path / "keys").write_text(f"a {KEY}")
    tenants = Tenants(path)
    assert tenants.identify({"authorization": f"Bearer {KEY}"}).tenant == "a"
    for refused in ("", KEY, f"Basic {KEY}", "Bearer \udcff"):
        with pytest.raises(ApiError):
            tenants.identify({"authorization": refused})


@pytest.mark.parametrize(
    ("limit", "granted"),
    [("", [0, 0, 3, 0]), ("priority=-2", [0, -1, 3, -2]), ("priority=2 # batch", [2, 2, 3, 2])],
)
def test_a_key_gets_the_priority_that_it_asks_for_up_to_its_limit(tmp_path, limit, granted):
    (path := tmp_path / "keys").write_text(f"a {KEY} {limit}")
    requests = ({"x-api-key": KEY, "x-kvatlas-priority": p} for p in ("", "-1", "+3", "-9"))
    assert [caller.priority for caller in map(Tenants(path).identify, requests)] == granted


def test_without_keys_any_whole_number_is_a_priority():
    assert Tenants(None).identify({"x-kvatlas-priority": "-70"}).priority == -70
    for asked in ("high", "1.5", "9" * 10, "\u0663"):
        with pytest.raises(ApiError, match="whole number"):
            Tenants(None).identify({"x-kvatlas-priority": asked})
