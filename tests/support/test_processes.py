import contextlib
from itertools import islice

from tests.support.processes import unshared_ports


def test_two_users_are_never_given_the_same_port_though_neither_binds_it():
    with contextlib.closing(unshared_ports()) as one, contextlib.closing(unshared_ports()) as other:
        ports = [port for pair in islice(zip(one, other, strict=True), 120) for port in pair]
    assert len(set(ports)) == 240
