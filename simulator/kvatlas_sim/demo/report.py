"""The table that compares routers."""

import statistics
from collections import Counter

from kvatlas_sim.demo.routers import CallResult


def table(outcomes: dict[str, list[CallResult]]) -> str:
    """A column for each router."""
    columns = [_figures(served) for served in outcomes.values()]
    rows = [["", *outcomes]] + [[label, *(c[label] for c in columns)] for label in columns[0]]
    return "\n".join(f"  {row[0]:<28}" + "".join(f"{c:>13}" for c in row[1:]) for row in rows)


def _figures(outcomes: list[CallResult]) -> dict[str, str]:
    prompt_tokens = sum(outcome.prompt_tokens for outcome in outcomes)
    cached_tokens = sum(outcome.cached_tokens for outcome in outcomes)
    waits_ms = [outcome.first_token_s * 1000 for outcome in outcomes]
    busiest = max(Counter(outcome.endpoint for outcome in outcomes).values())
    return {
        "Requests": f"{len(outcomes):,}",
        "Prompt tokens": f"{prompt_tokens:,}",
        "Hit rate": f"{cached_tokens / prompt_tokens:.1%}",
        "Time to first token, mean": f"{statistics.fmean(waits_ms):,.0f} ms",
        "Time to first token, p90": f"{statistics.quantiles(waits_ms, n=10)[-1]:,.0f} ms",
        "Busiest node's share": f"{busiest / len(outcomes):.1%}",
    }
