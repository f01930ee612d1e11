"""A table of a paper as data, and the training and scoring that fill its cells."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import mean, stdev
from typing import NamedTuple, Self

from experiments.common.measures import MeasureFunction, Measures, measure_class_ious
from experiments.common.tables import Table
from experiments.common.workspace import Options, Workspace
from mir_jax import InputError
from mir_jax.config import merge_options
from mir_jax.scenario import split_classes_into_steps

JOINT_ROW_KEY = "joint"  # This row learns all classes in one step.
SHOT_COUNT_PLACEHOLDER = "shots"  # A method option with this value takes the case's number of shots.
FEW_SHOT_ITERATIONS = 200  # the default length of a step that learns from shots


@dataclass(frozen=True)
class Row:
    """A method or a variant.

    Attributes:
        key: Its name for `--methods`.
        label: Its name in the table.
        options: Its training options, or None if it is not implemented and only the paper's figures are shown.
        paper_figures: The paper's figures, by case and then by measure.
        class_order: A permutation of the class numbers, from 1. By default the dataset's order is used.
    """

    key: str
    label: str
    options: Options | None
    paper_figures: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    class_order: Sequence[int] = ()


@dataclass(frozen=True)
class Overrides:
    """What the command line changes in every row.

    Attributes:
        options: Training options that outrank the experiment's and the row's.
        setting: Replaces the experiment's settings.
        later_iterations: The length of the steps after the first.
    """

    options: Options = field(default_factory=dict)
    setting: str | None = None
    later_iterations: int | None = None


class _Column(NamedTuple):
    case: str
    measure: str
    is_from_paper: bool


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """A table with a group of columns for each case.

    Attributes:
        name: The stem of the table's files.
        title: The script's help text.
        cases: Settings such as "3-3", or in a few-shot experiment "1-shot" and "5-shot".
        rows: The methods or variants.
        options: The training options of every row.
        measure: Computes the columns of one case.
        few_shot_setting: The setting of a few-shot experiment, in which a seed only draws the shots.
        seeds: The default of `--seeds`.
    """

    name: str
    title: str
    cases: Sequence[str]
    rows: Sequence[Row]
    options: Options
    measure: MeasureFunction = measure_class_ious
    few_shot_setting: str | None = None
    seeds: Sequence[int] = (0,)

    def select_case(self, case: str) -> Self:
        """Return the experiment for `case` alone, with a column for each class."""
        return replace(self, name=f"{self.name}-{case}", cases=[case], measure=measure_class_ious)

    def create_table(self, workspace: Workspace, overrides: Overrides) -> Table:
        """Return each measure's mean and standard deviation over the seeds, beside the paper's figure.

        Args:
            workspace: Trains and scores the models.
            overrides: Changes to every row.
        """
        cases = [overrides.setting] if overrides.setting and not self.few_shot_setting else self.cases
        row_cells = [self._compute_cells(workspace, row, cases, overrides) for row in self.rows]
        columns = list(dict.fromkeys(column for cells in row_cells for column in cells))
        measures = [(column.case, column.measure) for column in columns]
        columns.sort(key=lambda column: (cases.index(column.case), measures.index(column[:2]), column.is_from_paper))

        header = ["Method"]
        for column in columns:
            prefix = f"{column.case} " if len(cases) > 1 else ""
            suffix = " (paper)" if column.is_from_paper else ""
            header.append(prefix + column.measure + suffix)
        table = [header]
        for row, cells in zip(self.rows, row_cells, strict=True):
            label = f"{row.label} (paper only)" if row.options is None else row.label
            table.append([label, *(cells.get(column, "") for column in columns)])
        return table

    def _compute_cells(
        self, workspace: Workspace, row: Row, cases: Sequence[str], overrides: Overrides
    ) -> dict[_Column, str]:
        cells = {}
        for case in cases:
            if row.options is not None:
                results = [self._run_trial(workspace, row, case, seed, overrides) for seed in self.seeds]
                for measure in results[0]:
                    values = [result[measure] for result in results]
                    cells[_Column(case, measure, is_from_paper=False)] = _format_mean(values)
            for measure, value in row.paper_figures.get(case, {}).items():
                cells[_Column(case, measure, is_from_paper=True)] = f"{value:.1f}"
        return cells

    def _run_trial(self, workspace: Workspace, row: Row, case: str, seed: int, overrides: Overrides) -> Measures:
        """Train and score one row in one case with one seed."""
        options = _merge_layers(self.options, row.options or {}, overrides.options)
        options["seed"] = 0 if self.few_shot_setting else seed
        later_options = {}
        if self.few_shot_setting:
            shot_count = int(case.removesuffix("-shot"))
            iterations = overrides.options.get("iterations", FEW_SHOT_ITERATIONS)
            later_options = {"shots": shot_count, "seed": seed, "iterations": iterations}
            options["method_options"] = {
                name: shot_count if value == SHOT_COUNT_PLACEHOLDER else value
                for name, value in options["method_options"].items()
            }
        if overrides.later_iterations is not None:
            later_options["iterations"] = overrides.later_iterations

        class_names = _order_classes(workspace.get_class_names(), row)
        steps = split_classes_into_steps(class_names, overrides.setting or self.few_shot_setting or case)
        trained_steps = [class_names] if row.key == JOINT_ROW_KEY else steps
        models = workspace.train_models(trained_steps, options, later_options)
        return self.measure(steps, lambda step_index: workspace.score_model(models[step_index]))


def _merge_layers(*layers: Options) -> Options:
    """Merge options, of which later `layers` outrank earlier ones. `method_options` is merged key by key."""
    options: Options = {}
    for layer in layers:
        method_options = options.get("method_options", {}) | layer.get("method_options", {})
        options = merge_options(options, layer) | {"method_options": method_options}
    return options


def _order_classes(class_names: Sequence[str], row: Row) -> Sequence[str]:
    if not row.class_order:
        return class_names
    if len(row.class_order) != len(class_names):
        raise InputError(
            f"The row {row.key} orders {len(row.class_order)} classes, but the dataset has {len(class_names)}."
        )
    return [class_names[number - 1] for number in row.class_order]


def _format_mean(values: Sequence[float | None]) -> str:
    """Format the mean of the `values` that are not None, with their standard deviation if there are several."""
    numbers = [value for value in values if value is not None]
    if len(numbers) > 1:
        return f"{mean(numbers):.1f} ± {stdev(numbers):.1f}"
    return f"{numbers[0]:.1f}" if numbers else ""


def parse_paper_rows(
    text: str,
    cases: Sequence[str],
    measures: Sequence[str],
    row_options: Mapping[str, Options],
    row_labels: Mapping[str, str],
    skipped_column_count: int = 0,
) -> list[Row]:
    """Create a row for each line of a paper's table.

    Args:
        text: Each line has a row's key, and then a figure for each of `measures` in each of `cases`.
        cases: The column groups.
        measures: The columns of each group.
        row_options: The training options by key. A row without any is not implemented.
        row_labels: The labels by key. The default is the key.
        skipped_column_count: The number of leading figures in each line that belong to another experiment.
    """
    rows = []
    for line in text.strip().splitlines():
        key, *figures = line.split()
        values = map(float, figures[skipped_column_count:])
        paper_figures = {case: {measure: next(values) for measure in measures} for case in cases}
        rows.append(Row(key, row_labels.get(key, key), row_options.get(key), paper_figures))
    return rows
