"""Draws the README's plot from the table of 72 agents in docs/performance.md."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs"
PANELS = {"Turns a second": 1, "Prefix cache hits, %": 2, "Longest wait for a first token, s": 4}


def main():
    table = (DOCS / "performance.md").read_text().partition("| Router | Turns a second")[2]
    rows = [line.strip("| ").split(" | ") for line in table.partition("\n\n")[0].splitlines()[2:]]
    rows = [row for row in rows if "not streamed" not in row[0]]
    names = [row[0].replace("`", "").partition(", cache_aware")[0] for row in rows]
    colours = ["#2a9d6f" if name.startswith("kvatlas") else "#8a94a3" for name in names]
    figure = Figure(figsize=(10, 2.1), layout="constrained")
    for axes, (title, column) in zip(
        figure.subplots(1, 3, sharey=True), PANELS.items(), strict=True
    ):
        values = [float(row[column].rstrip("% s")) for row in rows]
        axes.bar_label(axes.barh(names, values, color=colours), padding=3)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set(xticks=[], xlim=(0, 1.2 * max(values)), ylim=(len(rows) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(DOCS / "images/agents.png", dpi=140)


if __name__ == "__main__":
    main()
