"""Turns the value of `--discover` into a source."""

import re
from pathlib import Path

from kvatlas import SetupError
from kvatlas_agent.discovery.base import EngineSource
from kvatlas_agent.discovery.dns import DnsSource
from kvatlas_agent.discovery.file import FileSource

_DNS = re.compile(r"dns:((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?):([0-9]{1,5})", re.ASCII)
_KUBERNETES = re.compile(r"k8s:([a-z0-9-]+)/\s*([^:\s][^:]*):([a-z0-9-]{1,15})")


def open_source(text: str, scheme: str) -> EngineSource:
    """`scheme` is that of the engines' URLs, where the source gives none."""
    if text.startswith("file:") and (path := text.removeprefix("file:")):
        return FileSource(Path(path).expanduser(), scheme)
    if (parts := _DNS.fullmatch(text)) and _is_port(parts[2]):
        return DnsSource(parts[1], int(parts[2]), scheme)
    if (parts := _KUBERNETES.fullmatch(text)) and (_is_port(parts[3]) or not parts[3].isdecimal()):
        from kvatlas_agent.discovery.kubernetes import KubernetesSource  # its library is large

        return KubernetesSource(parts[1], parts[2], parts[3], scheme)
    raise SetupError(
        f"--discover {text!r} is not of the form file:PATH, dns:NAME:PORT or "
        "k8s:NAMESPACE/SELECTOR:PORT"
    )


def _is_port(text: str) -> bool:
    return text.isdecimal() and 0 < int(text) <= 65_535
