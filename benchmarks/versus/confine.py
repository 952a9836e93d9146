"""Dynamo listens on every interface, unauthenticated, so all runs where only loopback exists."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1
_INSIDE = "KVATLAS_BENCH_OUTER_NETWORK"
_REFUSAL = (
    "Error: Dynamo listens on every interface without authentication, so this benchmark runs only "
    "in a network namespace of its own, and none could be made: {cause}"
)


def confine():
    """Start this program over in a new network namespace, unless that has been done."""
    if sys.platform != "linux" or not shutil.which("unshare"):
        sys.exit(_REFUSAL.format(cause="it needs Linux and util-linux's unshare"))
    if is_confined():
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", _IFF_UP))
        return
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    trial = subprocess.run([*unshare, "true"], capture_output=True, text=True)
    if trial.returncode:
        sys.exit(_REFUSAL.format(cause=trial.stderr.strip()))
    command = [*unshare, sys.executable, *sys.orig_argv[1:]]
    os.execvpe(command[0], command, os.environ | {_INSIDE: _network()})


def is_confined():
    return os.environ.get(_INSIDE, _network()) != _network()


def _network():
    return str(os.stat("/proc/self/ns/net").st_ino)  # noqa: PTH116
