"""A tenant's limits, in the headers that OpenAI's and Anthropic's packages know."""

import math
from datetime import UTC, datetime, timedelta

from kvatlas import Allowance
from kvatlas_engines.requests import MESSAGES


def retry_headers(retry_after_s: float) -> dict[str, str]:
    """Both packages prefer the one in milliseconds."""
    return {
        "Retry-After": str(max(math.ceil(retry_after_s), 1)),
        "Retry-After-Ms": str(max(math.ceil(retry_after_s * 1000), 1)),
    }


def allowance_headers(path: str, allowance: Allowance | None) -> dict[str, str]:
    if not allowance:
        return {}
    headers: dict[str, str] = {}
    for things, per_min, left, reset_s in (
        (
            "requests",
            allowance.requests_per_min,
            allowance.requests_left,
            allowance.requests_reset_s,
        ),
        ("tokens", allowance.tokens_per_min, allowance.tokens_left, allowance.tokens_reset_s),
    ):
        if not per_min:
            continue
        if path.startswith(MESSAGES):
            name = f"anthropic-ratelimit-{things}-{{}}"
            reset = (
                f"{datetime.now(UTC) + timedelta(seconds=math.ceil(reset_s)):%Y-%m-%dT%H:%M:%SZ}"
            )
        else:
            name, reset = f"x-ratelimit-{{}}-{things}", f"{round(reset_s, 3):.10g}s"
        values = {"limit": str(math.ceil(per_min)), "remaining": str(left), "reset": reset}
        headers |= {name.format(word): value for word, value in values.items()}
    return headers
