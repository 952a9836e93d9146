"""`kvatlas status`."""

import contextlib
import sys
import time
from collections import Counter
from typing import Annotated

from typer import Option

from kvatlas import NotFoundError, UnavailableError
from kvatlas_cli.admin import call, print_json, print_table, printable
from kvatlas_cli.options import Connection, Json, new_app, with_connection
from kvatlas_core.naming import some_of
from kvatlas_proto.v1 import types_pb2
from kvatlas_proto.v1.status_pb2 import PoolStatus, StatusRequest, StatusResponse, Tally
from kvatlas_proto.v1.status_pb2_grpc import StatusStub

_WATCH_S = 2.0
_WATCHED_NODES = 16  # the most nodes of a pool that --watch shows, to fit a screen
_CLEAR_SCREEN = "\x1b[H\x1b[2J"

app = new_app()


@app.command()
@with_connection
def status(
    connection: Connection,
    *,
    model: Annotated[str, Option(help="Only this pool.")] = "",
    watch: Annotated[bool, Option("--watch", help="Show it again every 2 seconds.")] = False,
    as_json: Json = False,
) -> None:
    """Show pools, nodes, versions, shards, load, hit rates and warnings."""
    request = StatusRequest(model=model)
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                _watch_once(connection, request, as_json)
                time.sleep(_WATCH_S)
    elif as_json:
        print_json(call(connection, "GetStatus", request, StatusStub))
    else:
        _print_status(call(connection, "GetStatus", request, StatusStub))


def _watch_once(connection: Connection, request: StatusRequest, as_json: bool) -> None:
    """Print one status. An outage does not end the watch, and JSON takes one line per status."""
    try:
        response = call(connection, "GetStatus", request, StatusStub)
    except (UnavailableError, NotFoundError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        return
    if as_json:
        print_json(response, indent=None)
    else:
        print(_CLEAR_SCREEN if sys.stdout.isatty() else "\n", end="")
        _print_status(response, _WATCHED_NODES)
    sys.stdout.flush()


def _print_status(response: StatusResponse, most_nodes: int | None = None) -> None:
    for pool in response.pools:
        if outages := [warning for warning in pool.warnings if warning.outage]:
            _say(f"Outage in {pool.model}: {outages[0].message}")
    servers = (
        server.address + " (leaving)" * server.leaving + " (no answer)" * (not server.answered)
        for server in response.members
    )
    _say(f"Servers: {', '.join(servers)}; registry revision {response.stamp.revision}")
    if not response.pools:
        print("No agent has connected. Start one beside each engine with `kvatlas agent`.")
    for pool in response.pools:
        print()
        _print_pool(pool, clustered=len(response.members) > 1)
        _print_traffic(pool)
        _print_changes(pool)
        _print_tenants(pool)
        print()
        _print_nodes(pool, most_nodes)
        _print_warnings(pool)


def _print_pool(pool: PoolStatus, clustered: bool) -> None:
    states = Counter(map(_state, pool.nodes)).most_common()
    counts = ", ".join(f"{count:,} {state}" for state, count in states)
    _say(f"Pool {pool.model}: {counts or 'no nodes'}")
    versions = (
        f"{v.version} on {len(v.nodes):,}"
        + ("" if v.serving else " (invalidated)" if v.invalidated else " (not serving)")
        for v in pool.versions
    )
    if pool.versions:
        _say(f"Versions: {', '.join(versions)}")
    if (queue := pool.queue).admission:
        _say(f"Demand: {queue.needed_nodes:.2f} nodes needed; admission {queue.admission}")
    if queue.admission not in ("", "off") or queue.held:
        _say(
            f"Queue: {queue.held:,} waiting, the longest for {queue.longest_wait_s:.1f} s; "
            f"mean wait {queue.recent_wait_s:.1f} s; {queue.refused:,} refused in all"
        )
    if clustered or len(pool.shards) > 1:
        _say(f"Home: {pool.home or 'no answer'}")
        print()
        rows = ([s.shard, s.nodes, s.owners[0], ", ".join(s.owners[1:])] for s in pool.shards)
        print_table(["SHARD", "NODES", "PRIMARY", "STANDBY"], rows)


def _print_traffic(pool: PoolStatus) -> None:
    total = pool.traffic.total
    if not (total.placements or total.refused_placements or total.degraded_placements):
        print("No request has been placed." if pool.home else "Its traffic is unknown.")
        return
    tallies = pool.traffic.recent, pool.traffic.total
    rows: list[list[object]] = [
        ["requests", *(tally.placements for tally in tallies)],
        ["refused", *(tally.refused_placements for tally in tallies)],
        ["degraded", *(tally.degraded_placements for tally in tallies)],
        ["untokenized", *(tally.untokenized_placements for tally in tallies)],
        ["prompt tokens", *(tally.prompt_tokens for tally in tallies)],
        ["hit rate", *(_share(tally.hit_rate, tally) for tally in tallies)],
    ]
    for name in pool.traffic.total.tokens.DESCRIPTOR.fields_by_name:
        if getattr(pool.traffic.total.tokens, name) or not name.startswith("hit_"):
            shares = (getattr(t.tokens, name) / max(t.prompt_tokens, 1) for t in tallies)
            rows.append([f"  {name.replace('_', ' ')}", *map(_share, shares, tallies)])
    print()
    print_table(["TRAFFIC", "LAST MINUTE", "TOTAL"], rows)


def _print_changes(pool: PoolStatus) -> None:
    if pool.changes:
        print("\nPrompts that differ from their conversation's last turn:")
    for change in pool.changes:
        whose, where = (
            change.tenant and f"{change.tenant}: ",
            change.part and f" in `{change.part}`",
        )
        cost = f"{change.tokens_per_hour:,.0f} tokens an hour"
        _say(f"  {whose}{change.share:.0%} of prompts change{where}, {cost}")


def _print_tenants(pool: PoolStatus) -> None:
    if not pool.tenants:
        return
    is_priced = pool.tenants[0].HasField("cost")
    rows = (
        [
            *(t.tenant, t.requests, t.forwarded, t.refusals, t.prompt_tokens),
            *(100 * t.cached_tokens / max(t.prompt_tokens, 1), t.output_tokens),
            *((f"{t.cost:,.2f}", f"{t.saved:,.2f}") if is_priced else (t.node_s, t.saved_node_s)),
        ]
        for t in pool.tenants
    )
    header = ["TENANT", "REQUESTS", "AT PEERS", "REFUSED", "PROMPT TOKENS", "HIT %", "OUTPUT"]
    print()
    print_table([*header, "COST" if is_priced else "NODE S", "SAVED BY HITS"], rows)


def _print_nodes(pool: PoolStatus, most: int | None) -> None:
    nodes, traffic = list(pool.nodes), pool.traffic
    if most and len(nodes) > most:
        nodes.sort(key=lambda node: -traffic.recent_placements.get(node.node, 0))
        busiest = {node.node for node in nodes[: most // 4]}
        nodes.sort(key=lambda node: (node.node not in busiest, _state(node) == "ready"))
    header = ["NODE", "STATE", "VERSION", "SHARD", "SHARE %", "IN FLIGHT", "RUNNING", "WAITING"]
    rows = (
        [
            *(node.node, _state(node), node.version, node.shard),
            100 * traffic.recent_placements.get(node.node, 0) / max(traffic.recent.placements, 1),
            node.bookings,
            *((node.load.running, node.load.waiting) if node.HasField("load") else ("-", "-")),
            *(node.cached_tokens, node.load.capacity_tokens or "-", node.reason),
        ]
        for node in nodes[:most]
    )
    print_table([*header, "GPU TOKENS", "CAPACITY", ""], rows)
    if most and len(nodes) > most:
        print(f"and {len(nodes) - most:,} more; without --watch, all are listed")


def _print_warnings(pool: PoolStatus) -> None:
    if pool.home and not pool.warnings:
        print("\nNo warnings.")
    for warning in pool.warnings:
        print()
        _say(f"Warning {warning.kind}: {warning.message}")
        if warning.nodes:
            _say(f"  Nodes: {some_of(warning.nodes, 8)}")
        _say(f"  {warning.remedy}")


def _state(node: types_pb2.NodeStatus) -> str:
    return types_pb2.NodeState.Name(node.state).split("_")[-1].lower()


def _share(share: float, tally: Tally) -> str:
    return f"{share:.1%}" if tally.prompt_tokens else "-"


def _say(line: str) -> None:
    print(printable(line))
