from kvatlas_routing.salts import salt_for


def test_salts_agree_between_replicas_and_differ_in_every_other_way():
    one, other = b"secret", b"another"
    assert salt_for(one, "a", "b") == salt_for(b"secret", "a", "b")
    asked = [("a", None), ("a", "b"), ("ab", None), ("a", "bc"), ("ab", "c"), ("a", "null")]
    assert len({salt_for(secret, *pair) for secret in (one, other) for pair in asked}) == 12
    assert salt_for(one, "a", "@/" * 200).isalnum()
    assert salt_for(one, "", "own") == "own"


def test_a_salt_is_what_the_manuals_openssl_command_prints():
    assert salt_for(b"secret", "search", None) == "10c2d0ea67d3f7c90ef3984f4460252b"
