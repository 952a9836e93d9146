"""What can be chosen about a picker."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kvatlas import SetupError
from kvatlas.transport.channels import is_loopback, split_address
from kvatlas_gateway.config import RoutingConfig


@dataclass(frozen=True, kw_only=True)
class PickerConfig(RoutingConfig):
    listen: str = "127.0.0.1:9002"
    insecure: bool = False

    fallback_list: bool = False
    rank_ports: bool = False
    trust_fairness_id: bool = False
    objectives: Mapping[str, int] = field(default_factory=dict)  # their priorities

    def __post_init__(self) -> None:
        super().__post_init__()
        host, _ = split_address(self.listen)
        if not (is_loopback(host) or (self.tls and self.tls.client_ca) or self.insecure):
            raise SetupError(
                f"anyone who reaches {self.listen} could book nodes and learn the engines' key: "
                "give --listen-client-ca, or --insecure if only your proxy can reach it"
            )
