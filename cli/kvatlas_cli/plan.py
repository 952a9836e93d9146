"""`kvatlas plan`."""

import json
from math import ceil
from typing import Annotated

from typer import Option

from kvatlas import SetupError
from kvatlas_cli.options import Json, new_app
from kvatlas_sim.plan import HOURS_A_MONTH, Plan, Sizing, plan, split_nodes

app = new_app()


@app.command()
def main(
    *,
    prefix_tokens: Annotated[
        int, Option(min=1, max=10**9, help="The length of a family's preamble.")
    ] = 1_200,
    kb_per_token: Annotated[
        float, Option(help="The KV size of a token; 320 for a 70B Llama at 16 bits.")
    ] = 320,
    cache_gb: Annotated[float, Option(help="The prefix cache of each node.")] = 8,
    families: Annotated[
        int, Option(min=1, max=10**9, help="How many different preambles there are.")
    ] = 64,
    nodes: Annotated[int, Option(min=1, max=10**5, help="The size of the fleet.")] = 8,
    hot_share: Annotated[
        float, Option(help="The share of traffic that the busiest family takes, up to 1.")
    ] = 0,
    node_hour_cost: Annotated[float, Option(help="The price of a node-hour.")] = 3.99,
    traffic: Annotated[
        list[str] | None,
        Option(metavar="MODEL=AMOUNT", help="Split the nodes between models. Repeatable."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Size a fleet's caches and cost, for prompt families that each share a preamble."""
    _check("--kb-per-token", kb_per_token, 0.001, 1e9)
    _check("--cache-gb", cache_gb, 0, 1e9)
    _check("--hot-share", hot_share, 0, 1)
    _check("--node-hour-cost", node_hour_cost, 0, 1e9)
    sizing = Sizing(
        prefix_tokens, kb_per_token, cache_gb, families, nodes, hot_share, node_hour_cost
    )
    result = plan(sizing)
    split = split_nodes(nodes, _parse_traffic(traffic or []))
    if as_json:
        print(json.dumps(result._asdict() | {"nodes_by_model": split}, indent=2))
        return
    lines = _describe(sizing, result) | {f"Nodes for {m}": str(n) for m, n in split.items()}
    width = max(map(len, lines))
    print("\n".join(f"{label:<{width}}  {value}" for label, value in lines.items()))


def _check(name: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        raise SetupError(f"{name} is {value:g}; it must be between {least:g} and {most:g}")


def _parse_traffic(entries: list[str]) -> dict[str, float]:
    traffic: dict[str, float] = {}
    for entry in entries:
        model, _, amount = entry.rpartition("=")
        if not model or model in traffic:
            raise SetupError(f"--traffic {entry!r}: expected MODEL=AMOUNT, once for each model")
        try:
            traffic[model] = float(amount)
        except ValueError:
            raise SetupError(f"--traffic {entry!r}: {amount!r} is not a number") from None
        _check(f"the traffic of {model!r}", traffic[model], 1e-9, 1e18)
    return traffic


def _describe(sizing: Sizing, result: Plan) -> dict[str, str]:
    # Round up, since any less would hold one copy too few.
    least_mb = ceil(round(result.least_cache_gb * 1e3, 6))
    return {
        "One preamble": f"{result.prefix_mb:,g} MB",
        "Copies that fit on a node": f"{result.copies_per_node:,} in {sizing.cache_gb:g} GB",
        "Families on a node": f"{result.families_per_node:,}",
        "Least cache a node needs": f"{least_mb / 1e3:,.3f} GB",
        "Hit rate, with even traffic": (
            f"{result.hit_rate:.1%} ({result.hit_rate_without_affinity:.1%} without affinity)"
        ),
        "Busiest node": f"{result.busiest_node_share:.1%} of the traffic",
        "Copies paid for": (
            f"{result.copies_paid:,} ({result.copies_paid_without_affinity:,} without affinity)"
        ),
        "Monthly cost": f"${result.monthly_cost:,.0f} ({HOURS_A_MONTH} hours)",
    }
