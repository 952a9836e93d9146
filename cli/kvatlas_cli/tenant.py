"""`kvatlas tenant`."""

from typing import Annotated

from typer import Argument, Option

from kvatlas import InvalidRequestError
from kvatlas_cli.admin import call, print_change, print_json, print_table
from kvatlas_cli.options import Connection, Json, KeepAtHome, new_app, with_connection
from kvatlas_proto.v1 import admin_pb2 as pb
from kvatlas_proto.v1.registry_pb2 import TenantSettings

Name = Annotated[str, Argument(help="As in the routers' file of API keys.")]

app = new_app("Set tenants' limits, shares and models.")


@app.command("list")
@with_connection
def list_tenants(connection: Connection, *, as_json: Json = False) -> None:
    """Show the tenants that have settings. `kvatlas status` shows what each has used."""
    tenants = call(connection, "ExportConfig", pb.ExportConfigRequest()).tenants
    if as_json:
        return print_json(pb.FleetConfig(tenants=tenants))
    rows = (
        [
            name,
            *(
                f"{n:,.10g}" if n else "-"
                for n in (t.requests_per_min, t.tokens_per_min, t.max_concurrent)
            ),
            f"{t.share or 1:g}",
            "yes" if t.keep_at_home else "no",
            ", ".join(t.models) or "all",
        ]
        for name, t in sorted(tenants.items())
    )
    header = ["TENANT", "REQUESTS/MIN", "TOKENS/MIN", "CONCURRENT", "SHARE", "AT HOME", "MODELS"]
    return print_table(header, rows)


@app.command("set")
@with_connection
def configure(
    connection: Connection,
    *,
    name: Name,
    requests_per_min: Annotated[float | None, Option(help="In each pool; 0 for no limit.")] = None,
    tokens_per_min: Annotated[
        float | None, Option(help="In each pool, with cached ones at a fraction; 0 for no limit.")
    ] = None,
    max_concurrent: Annotated[
        int | None,
        Option(min=0, max=10**9, help="In each pool, queued or running; 0 for no limit."),
    ] = None,
    share: Annotated[
        float | None, Option(help="Its weight under a backlog. A tenant without one has 1.")
    ] = None,
    models: Annotated[
        str | None,
        Option(metavar="A,B", help="The pools and adapters that it may use; '' for all."),
    ] = None,
    keep_at_home: KeepAtHome = None,
    as_json: Json = False,
) -> None:
    """Change the settings that are given."""
    settings = TenantSettings(
        requests_per_min=requests_per_min,
        tokens_per_min=tokens_per_min,
        max_concurrent=max_concurrent,
        share=share,
        models=[model.strip() for model in models.split(",")] if models else (),
        keep_at_home=keep_at_home,  # type: ignore[arg-type]  # None leaves it unset
    )
    if not settings.ListFields() and models is None:
        raise InvalidRequestError("no setting was given; `kvatlas tenant set --help` lists them")
    request = pb.ConfigureTenantRequest(
        tenant=name, settings=settings, replaces_models=models is not None
    )
    print_change(f"Changed {name}", call(connection, "ConfigureTenant", request), as_json)


@app.command()
@with_connection
def reset(connection: Connection, *, name: Name, as_json: Json = False) -> None:
    """Drop all of a tenant's settings, so that it has no limits."""
    request = pb.ConfigureTenantRequest(tenant=name, restore_defaults=True)
    print_change(f"Reset {name}", call(connection, "ConfigureTenant", request), as_json)
