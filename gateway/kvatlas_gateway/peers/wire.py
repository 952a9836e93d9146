"""What two gateways say to each other, beyond the APIs that any caller has."""

import msgspec

# GET: the models that the caller may use, and the versions on which each can be served now.
MODELS_PATH = "/kvatlas/v1/models"
# On a forwarded request: take it only if our score, in milliseconds, is below this.
OFFER_HEADER = "x-kvatlas-offer-ms"
# The status that declines an offer, with how long the request would have waited.
DECLINED, WAIT_HEADER = 412, "x-kvatlas-wait-ms"


class PeerModels(msgspec.Struct):
    versions: dict[str, frozenset[str]]  # by `POOL` or `POOL:ADAPTER`, under each of a pool's names


def model_name(pool: str, lora: str | None) -> str:
    return f"{pool}:{lora}" if lora else pool


def read_seconds(milliseconds: str | None) -> float | None:
    is_number = milliseconds and milliseconds.isascii() and milliseconds.isdecimal()
    return (
        int(milliseconds) / 1000 if milliseconds and is_number and len(milliseconds) < 10 else None
    )
