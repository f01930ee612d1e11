"""The HTML report: runs side by side, with every picture embedded."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import jinja2
import matplotlib.image
import numpy as np

from mir_jax.legend import Legend, is_color
from mir_jax.reporting import charts
from mir_jax.reporting.panels import PanelRow
from mir_jax.reporting.tables import format_csv
from mir_jax.results import Scores

SIGNATURE = b"<title>mir-jax report"
Table = list[list[str]]  # The first row is the header.


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """What the page shows of one run."""

    name: str
    legend: Legend  # Of the last step.
    scores: Mapping[int, Scores]  # By step number, ascending.
    settings: Mapping[str, object]
    metric_records: Sequence[charts.MetricRecord]
    token_responses: Sequence[PanelRow] = field(default_factory=list)

    @property
    def last_scores(self) -> Scores:
        return self.scores[max(self.scores)]

    @property
    def colors(self) -> dict[str, str]:
        return {map_class.name: map_class.color for map_class in self.legend.classes if is_color(map_class.color)}


def _create_data_uri(media_type: str, data: bytes | None) -> str | None:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}" if data else None


def _embed_panels(row: PanelRow) -> tuple[str, list[tuple[str, str | None]]]:
    embedded = []
    for panel in row.panels:
        buffer = io.BytesIO()
        matplotlib.image.imsave(buffer, panel.pixels, format="png", cmap="inferno", metadata={"Software": ""})
        embedded.append((panel.title, _create_data_uri("image/png", buffer.getvalue())))
    return row.title, embedded


def _format_percent(value: float | None) -> str:
    return "" if value is None else f"{value:z.1f}"


def _create_footer_rows(columns: Sequence[Scores]) -> Table:
    """Return the rows of mean IoUs and of splits, with a cell for each of `columns`."""
    rows = [
        [f"Mean of {group}", *(_format_percent(scores["miou"][group]) for scores in columns)]
        for group in ("old", "new", "all")
    ]
    return [
        *rows,
        ["Scored on", *("not scored" if scores["split"] == "none" else scores["split"] for scores in columns)],
    ]


def _compute_forgetting(step_scores: Sequence[Scores], name: str) -> float | None:
    """Return the best earlier IoU of a class minus its last, among the steps scored on the last one's split."""
    *earlier, last = (scores["iou"].get(name) for scores in step_scores if scores["split"] == step_scores[-1]["split"])
    best = max((iou for iou in earlier if iou is not None), default=None)
    return None if best is None or last is None else best - last


def _create_iou_table(run: RunSummary) -> Table:
    step_scores = list(run.scores.values())
    rows = [["Class", *(f"Step {number}" for number in run.scores), "Forgotten"]]
    for name in run.legend.names:
        values = [*(scores["iou"].get(name) for scores in step_scores), _compute_forgetting(step_scores, name)]
        rows.append([name, *map(_format_percent, values)])
    return rows + [[*row, ""] for row in _create_footer_rows(step_scores)]


def _create_confusion_table(run: RunSummary) -> Table | None:
    matrix = np.array(run.last_scores["confusion"])
    if not matrix.any():
        return None
    names = ["(background)", *run.legend.names]
    columns = range(0 if matrix[:, 0].any() else 1, len(names))
    rows = [
        [name, *(_format_percent(100 * counts[column] / counts.sum()) for column in columns)]
        for name, counts in zip(names, matrix, strict=True)
        if counts.any()
    ]
    return [["True \\ mapped", *(names[column] for column in columns)], *rows]


def _join_columns(title: str, runs: Sequence[RunSummary], columns: Sequence[Mapping[str, str]]) -> Table:
    """Return a table with a column for each run, and a row for each key of any of `columns`."""
    keys = dict.fromkeys(key for column in columns for key in column)
    rows = [[key, *(column.get(key, "") for column in columns)] for key in keys]
    return [[title, *(run.name for run in runs)], *rows]


def _format_settings(run: RunSummary) -> dict[str, str]:
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in run.settings.items()
        if value not in (None, {})
    }


def _create_csv(runs: Sequence[RunSummary]) -> bytes:
    rows = [
        [run.name, str(number), scores["split"], name, _format_percent(iou)]
        for run in runs
        for number, scores in run.scores.items()
        for name, iou in scores["iou"].items()
    ]
    return format_csv([["run", "step", "split", "class", "iou"], *rows]).encode("utf-8-sig", "backslashreplace")


def render_report(runs: Sequence[RunSummary], scenes: Sequence[PanelRow]) -> bytes:
    """Return the page, in UTF-8.

    Args:
        runs: The runs to compare.
        scenes: A row of pictures for each scene.
    """
    last_scores = [run.last_scores for run in runs]
    last_ious = [{name: _format_percent(iou) for name, iou in scores["iou"].items()} for scores in last_scores]
    mious = {run.name: {number: scores["miou"]["all"] for number, scores in run.scores.items()} for run in runs}
    loader = jinja2.PackageLoader("mir_jax.reporting")
    template = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template("report.html")
    page = template.render(
        summary=_join_columns("Class", runs, last_ious) + _create_footer_rows(last_scores),
        notes=[(run.name, run.last_scores["note"]) for run in runs if "note" in run.last_scores],
        colors={name: color for run in runs for name, color in run.colors.items()},
        csv=_create_data_uri("text/csv", _create_csv(runs)),
        progress=_create_data_uri("image/svg+xml", charts.draw_miou_chart(mious)),
        scenes=[_embed_panels(row) for row in scenes],
        settings=_join_columns("Setting", runs, [_format_settings(run) for run in runs]),
        runs=[
            {
                "name": run.name,
                "colors": run.colors,
                "iou": _create_iou_table(run),
                "confusion": _create_confusion_table(run),
                "losses": _create_data_uri("image/svg+xml", charts.draw_loss_chart(run.metric_records)),
                "responses": [_embed_panels(row) for row in run.token_responses],
            }
            for run in runs
        ],
    )
    return page.encode("utf-8", "backslashreplace")
