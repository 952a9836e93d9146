"""How `kvatlas simulate` and `kvatlas tune` print what they replayed, and the results."""

import sys
from typing import Any

from rich.console import Console
from rich.table import Table

from kvatlas_cli.simulation_options import Scenario
from kvatlas_sim.trace import spoken_duration

Fields = dict[str, Any]


def understood(scenario: Scenario) -> Fields:
    trace, setup, reading = scenario.trace, scenario.setup, scenario.reading
    return {
        "format": reading.format,
        "time_unit": reading.time_unit,
        "notes": reading.notes,
        "requests": len(trace.jobs),
        "oversized_requests": scenario.oversized_requests,
        "conversations": len({job.conversation for job in trace.jobs} - {None}),
        "duration_s": (trace.jobs[-1].time_s - trace.jobs[0].time_s) / scenario.speedup,
        "requests_per_s": trace.requests_per_s * scenario.speedup,
        "block_size": trace.block_size,
        "clients": setup.clients,
        "nodes": setup.nodes,
        "cache_tokens": setup.hardware.cache_tokens,
        "recorded_hit_rate": reading.hit_rate,
    }


def print_understood(fields: Fields, as_json: bool) -> None:
    """Describe the trace before the slow replay. Its notes go to stderr, even with --json."""
    if not as_json:
        text = f"{fields['requests']:,} requests at {_rounded(fields['requests_per_s'])} a second"
        text += f" over {spoken_duration(fields['duration_s'])}"
        if conversations := fields["conversations"]:
            text += f", with {conversations:,} conversations"
        unit = f", times in {fields['time_unit']}" if fields["time_unit"] else ""
        text += f" ({fields['format']}{unit}, blocks of {fields['block_size']} tokens),"
        if clients := fields["clients"]:
            text += f" replayed by {clients:,} clients"
        print(f"{text} on {fields['nodes']:,} nodes that cache {fields['cache_tokens']:,} each.")
        if oversized := fields["oversized_requests"]:
            print(f"Left out {oversized:,} requests that are larger than a node's cache.")
        sys.stdout.flush()
    for note in fields["notes"]:
        print(f"Note: {note}", file=sys.stderr)


def print_results(heading: str, results: dict[str, Fields], closed_loop: bool) -> None:
    """A row for each of `results`, which has the fields of a replay's Result."""
    refusals = any(result["refused_share"] for result in results.values())
    rows = []
    for name, result in results.items():
        row = {"hit rate": f"{result['hit_rate']:.1%}"}
        for label in ("mean", "p50", "p90", "p99"):
            row[f"TTFT {label}"] = f"{result[f'ttft_{label}_s'] * 1000:,.0f}"
        row["worst"] = f"{result['ttft_max_s'] * 1000:,.0f}"
        row["ITL"] = f"{result['itl_mean_s'] * 1000:,.1f}"
        row["busiest"] = f"{result['busiest_node_share']:.0%}"
        if closed_loop:
            row["an hour"] = f"{result['requests_per_hour']:,.0f}"
        if refusals:
            row["refused"] = f"{result['refused_share']:.1%}"
        if "capacity_speedup" in result:
            found = result["capacity_speedup"]
            row["capacity"] = "any" if found is None else f"{_rounded(found)}x"
        rows.append((name, row))
    table = Table(heading, box=None, pad_edge=False)
    for label in rows[0][1]:
        table.add_column(label, justify="right")
    for name, row in rows:
        table.add_row(name, *row.values())
    Console(width=160).print(table)


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
