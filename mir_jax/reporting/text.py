"""The commands' results as plain text. Importing this module must stay cheap."""

from collections.abc import Mapping, Sequence
from typing import Any

from mir_jax.results import (
    CacheResult,
    DatasetDescription,
    ExportResult,
    InitResult,
    MapResult,
    ModelDescription,
    ReportResult,
    Scores,
    TrainResult,
)

_SCORE_TITLES = {
    "train": "IoU on training data (no accuracy)",
    "held-out": "IoU on labels not trained on",
    "cross-validation": "IoU by cross-validation",
}


def _format_cell(value: Any) -> str:
    return {type(None): "-", float: "{:,.1f}", int: "{:,}"}.get(type(value), "{}").format(value)


def format_table(rows: Sequence[Sequence[Any]]) -> str:
    """Align `rows` in columns: the first to the left, and the others to the right."""
    cells = [[_format_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)]) for row in cells
    )


def _format_iou_table(columns: Mapping[str, Scores]) -> list[str]:
    """Return a table of the columns that have scores, if any, and then their notes."""
    notes = list(dict.fromkeys(scores["note"] for scores in columns.values() if "note" in scores))
    scored = {title: scores for title, scores in columns.items() if scores["split"] != "none"}
    if not scored:
        return notes
    last = list(scored.values())[-1]
    means: list[Mapping[str, object]] = [scores["miou"] for scores in scored.values()]
    rows: list[list[Any]] = [
        [_SCORE_TITLES.get(last["split"], f"IoU on {last['split']}"), *scored],
        *([name, *(scores["iou"].get(name) for scores in scored.values())] for name in last["iou"]),
        *([f"mean of {name}", *(column[name] for column in means)] for name in last["miou"]),
    ]
    return [format_table(rows), *notes]


def _format_unscored(scores: Scores) -> list[str]:
    if not scores.get("unscored"):
        return []
    names = ", ".join(map(repr, scores["unscored"]))
    return [f"{scores['unscored_fraction']:.1%} of the labelled pixels are not scored: the model has no class {names}."]


def format_scores(scores: Scores) -> str:
    """Format the result of `evaluate`."""
    pixel_lines = [f"{scores['pixels']:,} pixels scored"] if scores["pixels"] else []
    return "\n".join([*_format_iou_table({"%": scores}), *pixel_lines, *_format_unscored(scores)])


def format_run(result: TrainResult) -> str:
    """Format the result of `train`, `learn` or `demo`."""
    steps = result["steps"]
    lines = _format_iou_table({f"step {step['step']}": step["scores"] for step in steps})
    lines += _format_unscored(steps[-1]["scores"])
    lines += [f"Picture: {step['picture']}" for step in steps if "picture" in step]
    lines.append(f"Model: {result['model']}")
    if "report" in result:
        lines.append(f"Report: {result['report']}")
    return "\n".join(lines)


def _format_map(result: MapResult) -> str:
    hectares = result["hectares"]
    rows: list[list[Any]] = [["class", "pixels", *(["hectares"] if hectares else [])]]
    for name, pixel_count in result["pixels"].items():
        rows.append([name, pixel_count, *([f"{hectares[name]:,.2f}"] if hectares else [])])
    return "\n".join([*filter(None, (result["map"], result["probabilities"])), format_table(rows)])


def format_maps(results: list[MapResult]) -> str:
    """Format the result of `predict`."""
    return "\n\n".join(map(_format_map, results))


def _format_imagery(imagery: Mapping[str, Any]) -> str:
    resolution = f"{imagery['resolution']:g} m a pixel" if imagery["resolution"] else "resolution unknown"
    return f"Bands {imagery['bands']}, {imagery['dtype']}, {resolution}"


def _format_model(model: ModelDescription) -> str:
    settings = model["settings"]
    rows = [[c["name"], str(c["value"]), c["color"], c["step"]] for c in model["classes"]]
    lines = [
        f"{settings['backbone']} with {settings['head']}, trained by {settings['method']} "
        f"on {settings['crop']} px tiles; {model['parameters']:,} parameters",
        _format_imagery(model["inputs"]),
        f"Nodata is {model['nodata']}, background is {model['background']}{' (unused)' if model['complete'] else ''}",
        format_table([["class", "value", "colour", "step"], *rows]),
    ]
    return "\n".join(lines)


def _format_dataset(dataset: DatasetDescription) -> str:
    splits: list[Mapping[str, Any]] = list(dataset["splits"].values())
    rows = [
        ["pixels", *dataset["splits"]],
        *([name, *(split["pixels"][name] for split in splits)] for name in dataset["classes"]),
        *([f"({key})", *(split[key] for split in splits)] for key in ("background", "ignored", "nodata", "scenes")),
    ]
    imagery = [_format_imagery(dataset)] if dataset["bands"] else []
    problems = [f"Problem: {problem}" for problem in dataset["problems"]] or ["No problems found."]
    return "\n".join([*imagery, format_table(rows), *problems])


def format_description(result: ModelDescription | DatasetDescription) -> str:
    """Format the result of `inspect`."""
    return _format_model(result) if result["kind"] == "model" else _format_dataset(result)


def format_init(result: InitResult) -> str:
    """Format the result of `init`."""
    summary = f"Wrote {result['path']}: {result['scenes']} scenes, {len(result['classes'])} classes."
    return "\n".join([summary, *result["to_do"]])


def format_path(result: ReportResult | ExportResult) -> str:
    """Format the result of `report` or `export`."""
    return str(next(iter(result.values())))


def format_cache(result: CacheResult) -> str:
    """Format the result of `cache`."""
    rows = [
        [entry["path"], entry["bytes"] / 1e6, entry["last_used"], "deleted" if entry["deleted"] else ""]
        for entry in result["entries"]
    ]
    return format_table([["directory", "MB", "last used", ""], *rows])
