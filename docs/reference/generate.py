"""Writes the reference of flags, settings and metrics from the code. `make docs` runs it."""

import asyncio
import inspect
import re
import tempfile
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from typer import Context
from typer.core import TyperCommand, TyperGroup, TyperOption

from kvatlas_cli.main import SUBCOMMANDS, load_command
from kvatlas_core.placement.weights import WEIGHTS
from kvatlas_gateway.metrics import COUNTERS, HISTOGRAMS, GatewayMetrics
from kvatlas_proto.v1.registry_pb2 import PoolSettings
from kvatlas_server.pools.rules import settings_in_force
from tests.support.engines import Fleet, fetch
from tests.support.processes import Processes, free_address, run_kvatlas

FOLDER, CHECKOUT = Path(__file__).parent, Path(__file__).parents[2]
PROTO = CHECKOUT / "proto/kvatlas_proto/v1"
WEIGHTS_FILE = CHECKOUT / "core/kvatlas_core/placement/weights.py"
NOTICE = "<!-- Made from the code by `make docs`. Change the code, and not this file. -->\n"


def table(heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    cells = ([str(cell).replace("|", r"\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def flags_as_code(text):
    return re.sub(r"(?<![`\w-])(--[a-z][a-z0-9*-]*)", r"`\1`", " ".join(text.split()))


def flag_row(option):
    names, text = option.get_help_record(Context(TyperCommand("kvatlas")))
    text, notes = re.fullmatch(r"(.*?)\s*(?:\[((?:default|required|\d).*)\])?", text, re.S).groups()
    return f"`{names}`", (notes or "").removeprefix("default: "), flags_as_code(text)


def commands_page():
    leaves = {}
    for name in SUBCOMMANDS:
        command = load_command(name)
        inner = command.commands if isinstance(command, TyperGroup) else {"": command}
        leaves |= {f"{name} {sub}".strip(): leaf for sub, leaf in inner.items()}
    rows = {
        name: [flag_row(each) for each in leaf.params if isinstance(each, TyperOption)]
        for name, leaf in leaves.items()
    }
    shared = [row for row in rows["status"] if row in rows["agent"]]
    heading = ["Flag", "Default and range", "Meaning"]
    page = (
        "# Commands and flags\n\n"
        "Every flag can also be set in the environment: `--max-wait-s` is `KVATLAS_MAX_WAIT_S`.\n\n"
        f"## Connecting to a server\n\n{table(heading, shared)}"
    )
    for name, leaf in leaves.items():
        arguments = [p.name.upper() for p in leaf.params if not isinstance(p, TyperOption)]
        paragraphs = [flags_as_code(each) for each in inspect.cleandoc(leaf.help).split("\n\n")]
        if arguments:
            paragraphs.append(f"Arguments: {', '.join(f'`{each}`' for each in arguments)}.")
        own = rows[name]
        if set(shared) <= set(own):
            own = [row for row in own if row not in shared]
            paragraphs.append("It also takes the flags for [connecting](#connecting-to-a-server).")
        page += f"\n## kvatlas {name}\n\n" + "\n\n".join(paragraphs) + "\n"
        page += f"\n{table(heading, own)}" if own else ""
    return page


def commented(source, mark, name_pattern):
    """Each name with the comment above it. One without a comment shares the last."""
    comment, is_used = "", False
    for line in map(str.strip, source.splitlines()):
        if line.startswith(mark):
            comment, is_used = f"{'' if is_used else comment} {line[len(mark) :].strip()}", False
        elif found := re.search(name_pattern, line):
            is_used = True
            yield found[1], comment.strip()


def proto_fields(file, message):
    body = re.search(rf"^message {message} {{\n(.*?)^}}", (PROTO / file).read_text(), re.M | re.S)
    return list(commented(body[1], "//", r"(\w+) = \d+;"))


def settings_page():
    defaults = settings_in_force(PoolSettings())

    def default_of(name):
        value = getattr(defaults, name)
        if isinstance(value, bool | str):
            return f"`{str(value).lower()}`"
        return f"`{value:g}`" if isinstance(value, int | float) else ""

    def keys(file, message):
        return table(["Key", "Meaning"], ((f"`{n}`", t) for n, t in proto_fields(file, message)))

    settings = [
        (f"`{name}`", default_of(name), text)
        for name, text in proto_fields("registry.proto", "PoolSettings")
    ]
    named_weights = [
        (f"`{name}`", f"`{defaults.weights[name]:g}`", text)
        for name, text in commented(WEIGHTS_FILE.read_text(), "#", r"^(\w+): float")
        if name in WEIGHTS
    ]
    return (
        "# Settings of pools and tenants\n\n"
        "These are the keys of [the settings file](../guides/config.md). `kvatlas pool set` and "
        "`kvatlas tenant set`\ntake the same as [flags](commands.md), with `-` in place of `_`.\n\n"
        f"## A pool\n\n{keys('admin.proto', 'PoolConfig')}\n"
        f"## A pool's `settings`\n\n{table(['Key', 'Default', 'Meaning'], settings)}\n"
        f"## A pool's `weights`\n\n{table(['Key', 'Default', 'Meaning'], named_weights)}\n"
        f"## A tenant\n\n{keys('registry.proto', 'TenantSettings')}"
    )


def metrics_table(text):
    rows = []
    for family in text_string_to_metric_families(text):
        name = family.name + "_total" * (family.type == "counter")
        labels = dict.fromkeys(f"`{n}`" for s in family.samples for n in s.labels if n != "le")
        if name.startswith("kvatlas_"):
            rows.append((f"`{name}`", family.type, ", ".join(labels), family.documentation))
    return table(["Metric", "Type", "Labels", "Meaning"], sorted(rows))


def gateway_metrics():
    metrics = GatewayMetrics()
    for name, (_, labels) in COUNTERS.items():
        metrics.count(name, "pool", *["true"] * len(labels))
    for name in HISTOGRAMS:
        metrics.observe(name, "pool", 1)
    metrics.cache_bytes.labels("exact").set(0)
    return asyncio.run(metrics.page()).decode()


def metrics_page():
    """A server and an agent are run, since some metrics need a node, a tenant or a token."""
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder), quiet=True) as processes:
        (tokens := Path(folder) / "tokens").write_text("a-token-of-some-length\n")
        guarded, agent = processes.server("--admin-token-file", tokens), free_address()
        with Fleet(processes, 1, agent_flags=["--http", agent]) as fleet:
            run_kvatlas("tenant", "set", "t", "--share", "2", "--server", fleet.server.address)
            fleet.client.place(fleet.model, [1] * 32, tenant="t").finish()
            fleet.client.place(fleet.model, [1] * 32).finish()  # after the first one's report
            pages = [fetch(f"http://{at}/metrics")[1] for at in (fleet.server.http, agent)]
        lines = fetch(f"http://{guarded.http}/metrics")[1].splitlines(keepends=True)
        pages[0] += "".join(line for line in lines if "kvatlas_token_file" in line)
    return (
        "# Prometheus metrics\n\n"
        "[Monitoring](../guides/observability.md#metrics) says how to scrape them. A server and an "
        "agent also have the usual\n`process_` metrics, as does a gateway with one worker.\n\n"
        f"## Server\n\n{metrics_table(pages[0])}\n## Agent\n\n{metrics_table(pages[1])}\n"
        f"## Gateway and picker\n\n{metrics_table(gateway_metrics())}"
    )


PAGES = {"commands.md": commands_page, "settings.md": settings_page, "metrics.md": metrics_page}

if __name__ == "__main__":
    for file_name, make in PAGES.items():
        (FOLDER / file_name).write_text(NOTICE + make())
