"""`kvatlas version`."""

from typing import Annotated

from typer import Argument, Option

from kvatlas import InvalidRequestError
from kvatlas_cli.admin import call, print_change, print_json, print_table
from kvatlas_cli.options import Connection, Json, Model, new_app, with_connection
from kvatlas_core.naming import some_of
from kvatlas_proto.v1 import admin_pb2 as pb

app = new_app("List, move and invalidate model versions.")


@app.command("list")
@with_connection
def list_versions(
    connection: Connection,
    *,
    model: Annotated[str, Option(help="Only this pool.")] = "",
    as_json: Json = False,
) -> None:
    """Show each version, its nodes, and whether it serves."""
    listing = call(connection, "ListVersions", pb.ListVersionsRequest(model=model))
    if as_json:
        return print_json(listing)
    rows = (
        (v.model, v.version, _standing(v), v.blocks, some_of(v.nodes)) for v in listing.versions
    )
    return print_table(("MODEL", "VERSION", "STATE", "BLOCKS", "NODES"), rows)


@app.command()
@with_connection
def move(
    connection: Connection,
    *,
    version: Annotated[str, Argument(help="The version of the new weights.")],
    model: Model,
    node: Annotated[
        list[str] | None, Option(help="Only this node; may be repeated. By default, the pool.")
    ] = None,
    flushed: Annotated[
        bool, Option("--flushed", help="The caches were flushed after the weights changed.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Say that nodes now run other weights. Their old blocks stop counting at once."""
    request = pb.MoveVersionRequest(model=model, version=version, nodes=node, flushed=flushed)
    change = call(connection, "MoveVersion", request)
    wait = "" if flushed else "; one with blocks takes no traffic until flushed or restarted"
    print_change(f"Moved {some_of(change.nodes)} to {version}{wait}", change, as_json)


@app.command()
@with_connection
def serve(
    connection: Connection,
    *,
    versions: Annotated[
        list[str] | None, Argument(help="Name none to serve every valid version.")
    ] = None,
    model: Model,
    share: Annotated[
        list[str] | None,
        Option(metavar="VERSION=SHARE", help="Its share of the conversations, as 0.1 or 10%."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Choose the versions that take requests which pin none.

    Versions without a --share divide the rest evenly. With no share at all, cost alone decides.
    """
    shares = dict(map(_share, share or ()))
    request = pb.ServeVersionsRequest(model=model, versions=versions, shares=shares)
    change = call(connection, "ServeVersions", request)
    served = ", ".join(versions or ["every valid version"])
    print_change(f"Serving {served} on {some_of(change.nodes)}", change, as_json)


@app.command()
@with_connection
def invalidate(
    connection: Connection,
    *,
    version: Annotated[str | None, Argument(help="The version whose blocks are wrong.")] = None,
    model: Model,
    adapter: Annotated[
        str | None, Option(help="Instead, an adapter that was reloaded under the same name.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Stop crediting the blocks of a version or an adapter, on every tier and every server."""
    if bool(version) == bool(adapter):
        raise InvalidRequestError("name either a VERSION or an --adapter")
    request = pb.InvalidateRequest(model=model, version=version, adapter=adapter)
    change = call(connection, "Invalidate", request)
    if adapter:
        summary = f"Invalidated adapter {adapter} on {some_of(change.nodes)}"
    elif change.nodes:
        summary = f"Invalidated {version}; no traffic goes to {some_of(change.nodes)} until moved"
    else:
        summary = f"Invalidated {version}, which no node runs"
    print_change(summary, change, as_json)


def _share(text: str) -> tuple[str, float]:
    version, _, share = text.rpartition("=")
    try:
        return version, float(share.removesuffix("%")) / (100 if share.endswith("%") else 1)
    except ValueError:
        raise InvalidRequestError(f"--share {text!r} is not of the form v2=10%") from None


def _standing(version: pb.Version) -> str:
    if version.serving:
        return f"serving {version.share * 100:g}%" if version.HasField("share") else "serving"
    return "invalidated" if version.invalidated else "pinned only"
