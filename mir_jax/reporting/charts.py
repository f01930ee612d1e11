"""The report's SVG charts. Their text stays text, so the browser draws it with whatever fonts it has."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from mir_jax.inference.outputs import escape_control_characters

MetricRecord = Mapping[str, float]  # One line of metrics.jsonl.
_MAX_CURVE_POINTS = 150
_NOT_LOSS_TERMS = ("step", "iteration", "learning_rate", "loss")


def _render_svg(figure: Figure) -> bytes:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        labels = [escape_control_characters(str(line.get_label())) for line in axes.lines]
        legend = axes.legend(axes.lines, labels, frameon=False, fontsize=9, loc="upper left", bbox_to_anchor=(1, 1))
        for text in legend.get_texts():
            text.set_parse_math(False)
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # Only the layout uses Matplotlib's font.
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def draw_loss_chart(records: Sequence[MetricRecord]) -> bytes | None:
    """Return a chart of each step's loss terms by iteration, or None if `records` is empty."""
    steps = sorted({record["step"] for record in records})
    if not steps:
        return None
    column_count = min(3, len(steps))
    row_count = math.ceil(len(steps) / column_count)
    figure = Figure(figsize=(4 * column_count, 2.6 * row_count), layout="constrained")
    for number, step in enumerate(steps, 1):
        step_records = [record for record in records if record["step"] == step]
        terms = [name for name in step_records[0] if name not in _NOT_LOSS_TERMS]
        values = np.array([[record[name] for name in ("iteration", *terms)] for record in step_records])
        means = np.array([chunk.mean(0) for chunk in np.array_split(values, min(_MAX_CURVE_POINTS, len(values)))])
        axes = figure.add_subplot(row_count, column_count, number)
        for column, term in enumerate(terms, 1):
            axes.plot(means[:, 0], means[:, column], label=term, linewidth=1.2)
        axes.set(title=f"Step {step}", xlabel="iteration", ylim=(0, None))
    return _render_svg(figure)


def draw_miou_chart(mious: Mapping[str, Mapping[int, float | None]]) -> bytes | None:
    """Return a chart of `mious`, by run name and step number, or None if no step has one."""
    if all(miou is None for run_mious in mious.values() for miou in run_mious.values()):
        return None
    steps = sorted({step for run_mious in mious.values() for step in run_mious})
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="mIoU", ylim=(0, 100), xticks=steps)
    for name, run_mious in mious.items():
        axes.plot(list(run_mious), np.array(list(run_mious.values()), float), "o-", label=name)
    return _render_svg(figure)
