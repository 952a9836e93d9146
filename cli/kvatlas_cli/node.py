"""`kvatlas node`."""

from typing import Annotated

from typer import Argument, Option

from kvatlas_cli.admin import call, print_change
from kvatlas_cli.options import Connection, Json, new_app, with_connection
from kvatlas_proto.v1.admin_pb2 import NodeRequest

NodeId = Annotated[str, Argument(help="Its id, as `kvatlas status` shows it.")]
InPool = Annotated[str, Option(help="Needed only if several pools have a node of that id.")]

app = new_app("Drain, undrain and remove nodes.")


@app.command()
@with_connection
def drain(
    connection: Connection, *, node: NodeId, model: InPool = "", as_json: Json = False
) -> None:
    """Send a node no new requests. The drain holds across its restarts."""
    change = call(connection, "DrainNode", NodeRequest(node=node, model=model))
    print_change(f"Draining {node}", change, as_json)


@app.command()
@with_connection
def undrain(
    connection: Connection, *, node: NodeId, model: InPool = "", as_json: Json = False
) -> None:
    """Let a drained node take requests again."""
    change = call(connection, "UndrainNode", NodeRequest(node=node, model=model))
    print_change(f"Undrained {node}", change, as_json)


@app.command()
@with_connection
def remove(
    connection: Connection, *, node: NodeId, model: InPool = "", as_json: Json = False
) -> None:
    """Forget a node now. It comes back only if its agent is restarted."""
    change = call(connection, "RemoveNode", NodeRequest(node=node, model=model))
    print_change(f"Removed {node}", change, as_json)
