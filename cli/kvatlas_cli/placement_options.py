"""The flags that `kvatlas pool set` and `kvatlas simulate` share."""

from typing import Annotated

from typer import Option

from kvatlas import InvalidRequestError
from kvatlas_core.placement.weights import MAX_WEIGHT, WEIGHTS

WeightFlags = Annotated[
    list[str] | None,
    Option("--weight", metavar="NAME=VALUE", help=f"May be repeated, for: {', '.join(WEIGHTS)}."),
]
RecomputePrice = Annotated[
    float | None, Option(help="What a recomputed millisecond costs other requests.")
]
ADMISSION_HELP = "Whether and how requests are queued until a node is ready."


def parse_weights(flags: list[str] | None) -> dict[str, float]:
    weights = {}
    for flag in flags or ():
        name, _, value = flag.partition("=")
        name = name.strip().replace("-", "_")
        if name not in WEIGHTS:
            hint = f"there are {', '.join(WEIGHTS)}, and the flag --recompute-price"
            raise InvalidRequestError(f"--weight {flag!r} names no weight; {hint}")
        try:
            weights[name] = float(value)
        except ValueError:
            raise InvalidRequestError(f"--weight {flag!r} is not of the form tail=2.5") from None
        if not 0 <= weights[name] <= MAX_WEIGHT:
            raise InvalidRequestError(f"--weight {flag!r} must be from 0 to {MAX_WEIGHT:g}")
    return weights
