"""`kvatlas config`."""

import difflib
import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Argument, FileBinaryRead, Option

from kvatlas_cli.admin import call, print_change, printable
from kvatlas_cli.config_file import MAX_BYTES, from_yaml, to_yaml
from kvatlas_cli.options import Connection, new_app, with_connection
from kvatlas_core.naming import some_of
from kvatlas_proto.v1 import admin_pb2 as pb

app = new_app("Keep the settings of pools and tenants in a file.")


@app.command()
@with_connection
def export(connection: Connection) -> None:
    """Print what operators have decided, as YAML."""
    config = call(connection, "ExportConfig", pb.ExportConfigRequest())
    sys.stdout.buffer.write(to_yaml(config).encode())


@app.command()
@with_connection
def apply(
    connection: Connection,
    *,
    file: Annotated[FileBinaryRead, Argument(help="As `export` prints it; - for standard input.")],
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the difference, and change nothing.")
    ] = False,
) -> None:
    """Make the pools and tenants that a file names as it says: all of them, or none."""
    request = from_yaml(file.read(MAX_BYTES + 1), file.name)
    request.dry_run = dry_run
    result = call(connection, "ApplyConfig", request)
    before, after = (to_yaml(each).splitlines() for each in (result.before, result.after))
    for line in difflib.unified_diff(before, after, "server", file.name, n=8, lineterm=""):
        print(printable(line))
    for note in _left_as_it_is(request.config, result.after):
        print(printable(note))
    if before == after:
        print("Nothing to change.")
    elif dry_run:
        print("Nothing was changed, since this is a dry run.")
    else:
        print_change(f"Applied {file.name}", result.change, as_json=False)


def _left_as_it_is(given: pb.FleetConfig, result: pb.FleetConfig) -> Iterator[str]:
    others = sorted(result.pools.keys() - given.pools.keys())
    if others := others + sorted(result.tenants.keys() - given.tenants.keys()):
        yield f"Not in the file, and left as they are: {some_of(others)}."
    for model in sorted(result.pools.keys() & given.pools.keys()):
        asked, pool = given.pools[model], result.pools[model]
        if nodes := sorted({*pool.drained_nodes} - {*asked.drained_nodes}):
            yield f"Still drained in {model}, which has no `drained_nodes`: {some_of(nodes)}."
        if versions := sorted({*pool.invalidated_versions} - {*asked.invalidated_versions}):
            yield f"Still invalidated in {model}, since that is never lifted: {some_of(versions)}."
