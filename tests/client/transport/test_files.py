import pytest

from kvatlas.transport.credentials import key_secret, read_bearer_tokens

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16"]


@pytest.mark.parametrize("encoding", [*ENCODINGS, "cp1252"])
def test_a_token_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "tokens").write_bytes("# café\r\none\r\ntwo\r\n".encode(encoding))
    assert read_bearer_tokens(path) == ["one", "two"]


@pytest.mark.parametrize(
    "secret", [b"\xef\xbb\xbfsecret", "secret".encode("utf-16"), b"\x80\0\xff"]
)
def test_the_fleet_secret_is_never_decoded(tmp_path, secret):
    (path := tmp_path / "secret").write_bytes(secret + b"\n")
    assert key_secret(path) == secret
