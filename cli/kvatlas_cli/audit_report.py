"""An audit's report for people: on a terminal, and as a web page that needs no other file."""

from html import escape

from kvatlas_agent.audit.report import AuditReport, PoolReport, Waste
from kvatlas_cli.admin import print_table, printable

_HEADING = ["Prompt tokens", "Count", "Share", "Node time", "Cost a month"]
_COLOURS = ("#2a9d6f", "#e08a1e", "#c4453c", "#8a94a3")  # in the order of the rows
_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 52rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
.bar { display: flex; height: 1.75rem; margin: 1rem 0 }
.scroll { overflow-x: auto }
table { border-collapse: collapse; width: 100%; white-space: nowrap }
th, td { padding: .35rem .6rem; border-bottom: 1px solid #8884; text-align: right }
th:first-child, td:first-child { text-align: left }
i { display: inline-block; width: .8rem; height: .8rem; margin-right: .5rem }
"""


def print_report(report: AuditReport) -> None:
    for pool in report.pools:
        print(printable(_title(pool, report)), *_findings(pool, report), "", sep="\n")
        print_table(_HEADING, _rows(pool))
        print()
        _print_notes([*report.unseen, *pool.unseen])


def as_html(report: AuditReport) -> str:
    pools = "".join(_pool_as_html(pool, report) for pool in report.pools)
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Prefix cache audit</title><style>{_STYLE}</style>"
        f"<h1>Prefix cache audit</h1>{pools}"
        "<p>Made by <code>kvatlas audit</code> from the engines' KV events and counters.</p>"
        "</html>\n"
    )


def _pool_as_html(pool: PoolReport, report: AuditReport) -> str:
    bar, rows = "", ""
    for colour, (_, tokens, _), cells in zip(_COLOURS, _parts(pool), _rows(pool), strict=True):
        bar += f'<span style="flex: {tokens}; background: {colour}"></span>'
        shown = (f"{cell:,}" if isinstance(cell, int) else escape(cell) for cell in cells)
        rows += f'<tr><td><i style="background: {colour}"></i>{"<td>".join(shown)}'
    findings = "".join(f"<p>{escape(sentence)}</p>" for sentence in _findings(pool, report))
    return (
        f"<h2>{escape(_title(pool, report))}</h2>{findings}"
        f'<div class="bar" aria-hidden="true">{bar}</div>'
        f'<div class="scroll"><table><tr><th>{"<th>".join(_HEADING)}{rows}</table></div>'
        + _notes_as_html([*report.unseen, *pool.unseen])
    )


def _notes_as_html(notes: list[str]) -> str:
    items = "".join(f"<li>{escape(note)}" for note in notes)
    return items and f"<h3>What the audit could not see</h3><ul>{items}</ul>"


def _print_notes(notes: list[str]) -> None:
    if notes:
        print("What the audit could not see:", *(f"- {printable(n)}" for n in notes), "", sep="\n")


def _title(pool: PoolReport, report: AuditReport) -> str:
    nodes = f"{pool.nodes:,} node{'s' * (pool.nodes != 1)}"
    return f"{pool.model}: {nodes}, {report.duration_s:,.0f} s until {report.ended_at:%F %R} UTC"


def _findings(pool: PoolReport, report: AuditReport) -> list[str]:
    found = []
    if pool.hit_rate is not None:
        outlook = "Without KV events, the waste could not be measured."
        if pool.reachable_hit_rate is not None:
            outlook = f"Cache-aware routing could reach {pool.reachable_hit_rate:.0%}."
        found.append(f"The prefix cache hit rate was {pool.hit_rate:.0%}. {outlook}")
    if pool.crowded_out_tokens:
        found.append(
            f"That includes {pool.crowded_out_tokens:,} evicted tokens, whose room was taken by "
            "copies of blocks that other nodes had too."
        )
    if (most := pool.cache_tokens_to_keep_nine_tenths) and most > pool.cache_tokens:
        half = pool.cache_tokens_to_keep_half
        found.append(
            f"The caches hold {pool.cache_tokens:,} tokens in all. With such routing, {most:,} "
            "would have kept nine tenths of the evicted tokens"
            + ("." if half == most else f", and {half:,} half of them.")
        )
    if speed := pool.prefill_tokens_per_s:
        price = report.node_price_per_hour
        cost = f", and to cost {price:,g} an hour" if price else ""
        found.append(f"A node is taken to prefill {speed:,.0f} tokens a second{cost}.")
    return found


def _parts(pool: PoolReport) -> list[tuple[str, int, Waste]]:
    known = pool.cached_tokens + pool.cached_elsewhere_tokens + pool.evicted_tokens
    return [
        ("Cache hits", pool.cached_tokens, Waste()),
        (
            "Computed while another node held them",
            pool.cached_elsewhere_tokens,
            pool.cached_elsewhere,
        ),
        ("Computed again after an eviction", pool.evicted_tokens, pool.evicted),
        (
            "New" if pool.reachable_hit_rate is not None else "Unknown",
            max(pool.prompt_tokens - known, 0),
            Waste(),
        ),
    ]


def _rows(pool: PoolReport) -> list[list[str | int]]:
    return [
        [
            name,
            tokens,
            f"{tokens / pool.prompt_tokens:.0%}" if pool.prompt_tokens else "",
            "" if waste.node_seconds is None else f"{waste.node_seconds:,.1f} s",
            "" if waste.cost_per_month is None else f"{waste.cost_per_month:,.0f}",
        ]
        for name, tokens, waste in _parts(pool)
    ]
