"""What each experiment plans and tabulates, with training replaced by a stub."""

import csv
import io
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import mir_jax
from experiments import dealt_scenes, dubai, ehnet_table5, few_shot_small, pascal_5i, table1, table5
from experiments.common import tables
from experiments.common.experiment import Overrides
from experiments.common.workspace import Workspace
from tests.experiments.scripts import EXPERIMENTS


@dataclass
class StubWorkspace:
    """Validates the options. Class `i` has an IoU of `10 * i + step index + seed` once it is learned."""

    class_count: int
    calls: list = field(default_factory=list)

    def get_class_names(self):
        return [str(number) for number in range(1, self.class_count + 1)]

    def train_models(self, steps, options, later_options):
        settings = mir_jax.resolve_settings(vars(mir_jax.resolve_settings({}, None, options)), None, later_options)
        self.calls.append((steps, options, later_options))
        return [(steps[: index + 1], index + settings.seed) for index in range(len(steps))]

    def score_model(self, model):
        steps, offset = model
        return {name: 10.0 * int(name) + offset for names in steps for name in names}


def create_rows(experiment, workspace, **fields):
    """Return the cells of the table by row label and column name."""
    header, *rows = replace(experiment, **fields).create_table(workspace, Overrides())
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def test_every_row_has_valid_options():
    for name, experiment in EXPERIMENTS.items():
        aerial_class_count = 6 if "1-1s" in experiment.cases or "deepglobe" in name else 5
        workspace = StubWorkspace({"5-5s": 20, "20-20s": 80}.get(experiment.few_shot_setting, aerial_class_count))
        assert len(create_rows(experiment, workspace, seeds=[0])) == len(experiment.rows)
        implemented_rows = [row for row in experiment.rows if row.options is not None]
        assert len(workspace.calls) == len(implemented_rows) * len(experiment.cases)


def test_cells_hold_means_over_seeds():
    rows = create_rows(table1.EXPERIMENT, StubWorkspace(6), seeds=[0, 2])
    assert [rows["MiR"][f"2-2-2 {name}"] for name in ("Old", "New", "All")] == [
        "28.0 ± 1.4",
        "58.0 ± 1.4",
        "38.0 ± 1.4",
    ]
    assert rows["Joint"]["2-2-2 New"] == "56.0 ± 1.4"  # one step, scored on the setting's last classes
    assert rows["MiR"]["1-1s All (paper)"] == "67.9"
    assert rows["DisALL (paper only)"]["3-3 Old"] == ""
    assert rows["DisALL (paper only)"]["3-3 Old (paper)"] == "60.7"


def test_class_order_permutes_steps():
    rows = create_rows(table5.EXPERIMENT, StubWorkspace(6))
    assert rows["MiR 416253"]["New"] == "35.0"
    with pytest.raises(mir_jax.InputError, match="orders 6 classes, but the dataset has 5"):
        create_rows(table5.EXPERIMENT, StubWorkspace(5))


def test_few_shot_seed_only_draws_shots():
    workspace = StubWorkspace(20)
    rows = create_rows(pascal_5i.EXPERIMENT, workspace, seeds=[3], cases=["5-shot"])
    assert [rows["EHNet with the prior"][name] for name in ("New 0", "Base 2", "New 2")] == ["33.0", "60.0", "135.0"]
    _, options, later_options = workspace.calls[-1]
    assert (options["seed"], options["method_options"]) == (0, {"episode_shots": 5, "base_shots": 5})
    assert later_options == {"shots": 5, "seed": 3, "iterations": 200}


def test_ablation_averages_later_sessions():
    row = create_rows(ehnet_table5.EXPERIMENT, StubWorkspace(20), seeds=[0])["4"]
    assert row == {"Method": "4", "Base": "57.0", "Base (paper)": "46.2", "New": "132.0", "New (paper)": "49.6"}


@pytest.mark.parametrize(
    ("experiment", "row_key", "expected_names"),
    [
        (dubai.EXPERIMENT, "mir", ["mir-segtoken-seed0-c6a0de10", "mir-segtoken-seed0-59bb0a43"]),
        (dubai.EXPERIMENT, "quick", ["quick-segtoken-seed0-bfdee444", "quick-segtoken-seed0-25471f45"]),
        (few_shot_small.EXPERIMENT, "ehnet", ["ehnet-ehnet-seed0-ea172896", "ehnet-ehnet-seed0-b7cfc56c"]),
    ],
)
def test_run_names_are_stable(experiment, row_key, expected_names, monkeypatch):
    """Users' finished runs have these names, and would train again if one changed."""
    run_names = []

    def record_run(*paths, **options):
        run_names.append(paths[-1].name)
        return {"model": paths[-1] / "step-1"}

    dataset = SimpleNamespace(scheme=SimpleNamespace(classes=list("abcde")), splits={})
    monkeypatch.setattr(mir_jax, "open_dataset", lambda _: dataset)
    monkeypatch.setattr(mir_jax, "train", record_run)
    monkeypatch.setattr(mir_jax, "learn", record_run)
    monkeypatch.setattr(Workspace, "score_model", lambda *_: dict.fromkeys("abcde", 0.0))
    rows = [row for row in experiment.rows if row.key == row_key]
    create_rows(experiment, Workspace(Path(), Path(), "test"), rows=rows, seeds=[0], cases=experiment.cases[:1])
    assert run_names == expected_names


def test_iou_drop_excludes_new_class_pixels():
    before = np.array([[0, 0], [2, 8]])
    after = np.array([[0, 0, 0], [0, 7, 3], [0, 50, 50]])
    assert dealt_scenes.compute_largest_iou_drop(before, after) == pytest.approx(80 - 70)


def test_table_formats_escape_cells():
    assert tables.format_markdown([["a|b\nc", "<b>=x"]]).startswith(r"| a\|b c | \<b\>=x |")
    assert r"=\$\textbackslash{}y\_\{\$ & 1 $\pm$ 2\% \\" in tables.format_latex([["=$\\y_{$", "1 ± 2%"]])
    assert list(csv.reader(io.StringIO(tables.format_csv([["=a", " @b", "c,d"]])))) == [["'=a", "' @b", "c,d"]]
