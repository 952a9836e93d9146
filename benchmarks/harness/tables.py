"""Results as Markdown tables."""

from itertools import chain


def print_table(header, rows):
    for cells in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
