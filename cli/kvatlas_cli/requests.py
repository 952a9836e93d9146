"""`kvatlas requests`."""

import sys
from typing import Annotated

from typer import Argument, Option

from kvatlas import NotFoundError
from kvatlas_cli.admin import call, print_json, print_table, printable
from kvatlas_cli.options import Connection, Json, new_app, with_connection
from kvatlas_core.accounting.request_log import MAX_LOGGED
from kvatlas_proto.v1.status_pb2 import ListRequestsRequest, RequestRecord
from kvatlas_proto.v1.status_pb2_grpc import StatusStub

_CAUSES = {
    "new": "had not been seen before",
    "changed": "were lost because the prompt differs from its conversation's last turn",
    "evicted": "had been cached, and were evicted",
    "passed_over": "were cached on a node that was too busy or not eligible",
    "invalidated": "were cached before a change of version or an invalidation",
}

app = new_app()


@app.command()
@with_connection
def requests(
    connection: Connection,
    *,
    request_id: Annotated[
        str, Argument(metavar="[ID]", help="Explain this request, by its X-Request-Id.")
    ] = "",
    model: Annotated[str, Option(help="Only this pool's.")] = "",
    tenant: Annotated[str, Option(help="Only this tenant's.")] = "",
    node: Annotated[str, Option(help="Only those that were placed on this node.")] = "",
    slower_than_s: Annotated[
        float, Option(min=0, help="Only those that waited so long for their first token.")
    ] = 0,
    slowest: Annotated[
        bool, Option("--slowest", help="The slowest first, not the newest.")
    ] = False,
    limit: Annotated[int, Option(min=1, max=1000, help="How many to list.")] = 20,
    as_json: Json = False,
) -> None:
    """List the recent requests of all routers, or explain one."""
    query = ListRequestsRequest(
        id=request_id,
        model=model,
        tenant=tenant,
        node=node,
        slower_than_s=slower_than_s,
        slowest=slowest,
        limit=limit,
    )
    response = call(connection, "ListRequests", query, StatusStub)
    for server in response.unanswered:
        print(f"Server {printable(server)} did not answer; its part is missing.", file=sys.stderr)
    if request_id and not response.requests:
        raise NotFoundError(
            f"no request {request_id!r} is known; a pool keeps its last {MAX_LOGGED:,} requests, "
            "without those that failed before placement or that a response cache answered"
        )
    if as_json:
        print_json(response)
    elif request_id:
        # A request that was placed again, or an id that was used again, has several records.
        print("\n\n".join("\n".join(map(printable, _story(r))) for r in response.requests[::-1]))
    elif response.requests:
        header = ["ID", "AGE S", "MODEL", "TENANT", "NODE", "OUTCOME", "FIRST TOKEN MS", "TOKENS"]
        print_table([*header, "CACHED", "MISS"], map(_row, response.requests))
    else:
        print("No recent request matches.")


def _row(record: RequestRecord) -> list[object]:
    cached = record.cached_tokens if record.HasField("cached_tokens") else record.predicted_tokens
    return [
        *(record.id, record.age_s, record.model, record.tenant or "-", record.node or "-"),
        *(record.outcome, round(record.waited_s * 1000), record.prompt_tokens, cached),
        f"{record.miss.cause} {record.miss.changed_at}",
    ]


def _story(record: RequestRecord) -> list[str]:
    whose = f" of {record.tenant}" if record.tenant else ""
    when = f"{record.age_s:,.1f} s ago"
    lines = [
        f"Request {record.id}{whose} for {record.model}, {when}: {record.outcome}",
        f"Router:    {record.router}",
        f"Time:      {', '.join(_times(record))}",
    ]
    if not record.node:
        return [*lines, f"Refused:   {record.reason}"]
    lines.append(f"Node:      {record.chosen_node}; {record.reason}")
    if record.node != record.chosen_node:
        lines.append(f"Moved to:  {record.node}, since its router could not use the chosen node")
    if record.runner_up:
        cached = record.runner_up_cached_tokens
        lines.append(f"Runner-up: {record.runner_up}, with {cached:,} tokens cached")
    found = f"{record.cached_tokens:,}" if record.HasField("cached_tokens") else "not reported"
    lines.append(
        f"Prompt:    {record.prompt_tokens:,} tokens; {record.predicted_tokens:,} predicted as "
        f"cached; by the engine's count, {found}"
    )
    if miss := record.miss if record.HasField("miss") else None:
        where = f", first in {miss.changed_at}" if miss.changed_at else ""
        lines.append(
            f"Miss:      {miss.cause}; {miss.tokens:,} tokens {_CAUSES[miss.cause]}{where}"
        )
    return lines


def _times(record: RequestRecord) -> list[str]:
    steps = {"tokenizing": record.tokenize_s, "queued": record.queued_s}
    if record.HasField("prefill_s"):
        steps["the engine's queue and prefill"] = record.prefill_s
        steps["decoding"] = record.engine_s - record.prefill_s
    elif record.node:
        steps["in the engine"] = record.engine_s
    return [f"{name} {seconds * 1000:,.0f} ms" for name, seconds in steps.items()]
