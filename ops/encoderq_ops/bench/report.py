"""A benchmark's rows as a table, and as a plot."""

from pathlib import Path
from typing import Any

from encoderq.presence import STAGES
from encoderq_ops.bench.measurements import Row
from encoderq_ops.status import table

_COLUMNS = {
    "requests/s": ("requests_per_s", ",.0f"),
    "texts/s": ("texts_per_s", ",.0f"),
    "tokens/s": ("tokens_per_s", ",.0f"),
    "p50 ms": ("p50_ms", ",.2f"),
    "p99 ms": ("p99_ms", ",.2f"),
    "tokens a batch": ("tokens_a_batch", ",.0f"),
    "idle": ("idle_share", ".0%"),
}


def as_text(rows: list[Row]) -> str:
    figures = [
        [_label(row), *(format(row[k], how) if k in row else "" for k, how in _COLUMNS.values())]
        for row in rows
    ]
    stages = [
        [_label(row), *(f"{row['stage_ms'][stage]:,.2f}" for stage in STAGES)]
        for row in rows
        if "stage_ms" in row
    ]
    return table(["", *_COLUMNS], figures) + "\n\n" + table(["mean ms in", *STAGES], stages)


def as_line(row: Row) -> str:
    figures = (f"{row[key]:{how}} {head}" for head, (key, how) in _COLUMNS.items() if key in row)
    return f"{_label(row)}: {'; '.join(figures)}"


def save_plot(rows: list[Row], title: str, path: Path) -> None:
    """Draw the rows to a file, with matplotlib."""
    from matplotlib.figure import Figure

    panels = {
        _plot_rates: [row for row in rows if "texts_per_s" in row and not _is_light(row)],
        _plot_latencies: [row for row in rows if row["name"] == "arrivals"],
        _plot_stages: [row for row in rows if _is_light(row)],
    }
    panels = {plot: its_rows for plot, its_rows in panels.items() if its_rows}
    figure = Figure(figsize=(4.6 * len(panels), 3), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for number, (plot, its_rows) in enumerate(panels.items(), 1):
        plot(figure.add_subplot(1, len(panels), number), its_rows)
    figure.savefig(path, dpi=100)


def _plot_rates(axes: Any, rows: list[Row]) -> None:
    bars = axes.barh(list(map(_label, rows)), [row["texts_per_s"] for row in rows])
    axes.bar_label(bars, fmt="{:,.0f}", padding=2)
    axes.set(title="Texts a second", xticks=[], xmargin=0.25)
    axes.invert_yaxis()


def _plot_latencies(axes: Any, rows: list[Row]) -> None:
    for share in ("p50", "p99"):
        points = [(row["requests_per_s"], row[f"{share}_ms"]) for row in rows]
        axes.plot([x for x, _ in points], [y for _, y in points], marker="o", label=share)
    axes.set(title="Round trip, with Poisson arrivals", xlabel="requests a second", ylabel="ms")
    axes.set_ylim(bottom=0)
    axes.legend()


def _plot_stages(axes: Any, rows: list[Row]) -> None:
    for number, stage in enumerate(STAGES):
        before = [sum(row["stage_ms"][each] for each in STAGES[:number]) for row in rows]
        lengths = [row["stage_ms"][stage] for row in rows]
        axes.barh(list(map(_label, rows)), lengths, left=before, label=stage)
    axes.set(title="A live query's time, by stage", xlabel="mean ms")
    axes.invert_yaxis()
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def _is_light(row: Row) -> bool:
    return row["name"] in ("idle", "arrivals", "live") and "stage_ms" in row


def _label(row: Row) -> str:
    rate = f" {row['offered_per_s']:,.0f}/s" if "offered_per_s" in row else ""
    names = {"live": "mixed: live", "bulk": "mixed: bulk"}
    return f"{names.get(row['name'], row['name'])}{rate}"
