"""`kvatlas pool`."""

import re
from typing import Annotated

from typer import Option

from kvatlas import InvalidRequestError
from kvatlas_cli.admin import call, print_change, print_json, print_table
from kvatlas_cli.options import Connection, Json, KeepAtHome, Model, new_app, with_connection
from kvatlas_cli.placement_options import ADMISSION_HELP, RecomputePrice, WeightFlags, parse_weights
from kvatlas_core.naming import some_of
from kvatlas_core.placement.settings import Admission
from kvatlas_proto.v1 import admin_pb2 as pb
from kvatlas_proto.v1.registry_pb2 import PoolSettings, ZoneLatency

Rate = Annotated[float | None, Option(help="How fast this tier reloads to the GPU.")]

app = new_app("Show and change a pool's settings, and rank its prefixes.")


@app.command()
@with_connection
def show(connection: Connection, *, model: Model, as_json: Json = False) -> None:
    """Show the settings in force."""
    settings = call(connection, "GetPoolSettings", pb.GetPoolSettingsRequest(model=model))
    if as_json:
        return print_json(settings)
    rows = [
        (field.name.replace("_", "-"), f"{value:.12g}")
        for field, value in settings.ListFields()
        if isinstance(value, int | float) and not isinstance(value, bool)
    ]
    rows.append(("keep-at-home", "yes" if settings.keep_at_home else "no"))
    rows.append(("admission", settings.admission))
    rows += [("weight", f"{name}={value:g}") for name, value in sorted(settings.weights.items())]
    rows += [("zone-latency", f"{z.zone},{z.other_zone}={z.ms:g}") for z in settings.zone_latencies]
    return print_table(("SETTING", "VALUE"), rows)


@app.command("set")
@with_connection
def configure(
    connection: Connection,
    *,
    model: Model,
    shards: Annotated[
        int | None, Option(min=1, max=256, help="Among how many shards its keys are divided.")
    ] = None,
    max_share: Annotated[
        float | None, Option(help="Under load, the most of the arrivals that one node takes.")
    ] = None,
    keep_share: Annotated[
        float | None,
        Option(help="The share of the GPU caches in which a tenant's marked prefixes are kept."),
    ] = None,
    cached_token_fraction: Annotated[
        float | None, Option(help="What a cached token costs a tenant, where any other costs 1.")
    ] = None,
    node_price_per_hour: Annotated[
        float | None, Option(help="For the tenants' costs in `kvatlas status`.")
    ] = None,
    keep_at_home: KeepAtHome = None,
    admission: Annotated[Admission | None, Option(help=ADMISSION_HELP)] = None,
    recompute_price: RecomputePrice = None,
    weight: WeightFlags = None,
    cpu_tokens_per_s: Rate = None,
    disk_tokens_per_s: Rate = None,
    external_tokens_per_s: Rate = None,
    cross_zone_ms: Annotated[
        float | None, Option(help="The latency between zones that are not listed.")
    ] = None,
    zone_latency: Annotated[
        list[str] | None, Option(metavar="ZONE,ZONE=MS", help="May be repeated.")
    ] = None,
    restore_defaults: Annotated[
        bool, Option("--restore-defaults", help="Go back to the defaults first.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Change the settings that are given. The pool need not have nodes yet."""
    settings = PoolSettings(
        shards=shards,
        max_share=max_share,
        keep_share=keep_share,
        cached_token_fraction=cached_token_fraction,
        node_price_per_hour=node_price_per_hour,
        keep_at_home=keep_at_home,  # type: ignore[arg-type]  # None leaves it unset
        admission=admission,
        recompute_price=recompute_price,
        weights=parse_weights(weight),
        cpu_tokens_per_s=cpu_tokens_per_s,
        disk_tokens_per_s=disk_tokens_per_s,
        external_tokens_per_s=external_tokens_per_s,
        cross_zone_ms=cross_zone_ms,
        zone_latencies=map(_zone_latency, zone_latency or ()),
    )
    if not (settings.ListFields() or restore_defaults):
        raise InvalidRequestError("no setting was given; `kvatlas pool set --help` lists them")
    request = pb.ConfigurePoolRequest(
        model=model, settings=settings, restore_defaults=restore_defaults
    )
    change = call(connection, "ConfigurePool", request)
    print_change(f"Changed {model}, which has {some_of(change.nodes)}", change, as_json)


@app.command()
@with_connection
def rank(
    connection: Connection,
    *,
    model: Model,
    limit: Annotated[int, Option(min=1, max=256, help="How many prefixes to list.")] = 20,
    as_json: Json = False,
) -> None:
    """Show the prefixes most worth keeping, and the nodes cheapest to remove."""
    ranking = call(connection, "Rank", pb.RankRequest(model=model, limit=limit))
    if as_json:
        return print_json(ranking)
    print_table(
        ("PREFIX", "TOKENS", "HITS", "AGE S", "SAVES TOKENS/S", "HOLDERS"),
        (
            (f"{p.key:016x}", p.tokens, p.hits, p.age_s, p.saved_tokens_per_s, some_of(p.holders))
            for p in ranking.prefixes
        ),
    )
    print()
    losses = ((node.node, node.lost_tokens_per_s) for node in ranking.nodes)
    return print_table(("NODE", "REMOVING IT LOSES TOKENS/S"), losses)


@app.command()
@with_connection
def forget(connection: Connection, *, model: Model, as_json: Json = False) -> None:
    """Forget a pool that has no nodes, so that requests for it no longer wait for one."""
    change = call(connection, "ForgetPool", pb.ForgetPoolRequest(model=model))
    print_change(f"Forgot {model}", change, as_json)


def _zone_latency(text: str) -> ZoneLatency:
    parts = re.fullmatch(r"([^,]+),([^,=]+)=\s*(\d+\.?\d*|\.\d+)\s*", text)
    if not parts:
        raise InvalidRequestError(f"--zone-latency {text!r} is not of the form east,west=12")
    return ZoneLatency(zone=parts[1].strip(), other_zone=parts[2].strip(), ms=float(parts[3]))
