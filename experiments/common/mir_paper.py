"""The comparisons in the MiR paper's Tables 1 and 2, with its figures, and the same comparison on Dubai."""

from collections.abc import Sequence

from experiments.common.experiment import JOINT_ROW_KEY, Experiment, Row, parse_paper_rows
from experiments.common.measures import measure_mean_ious
from experiments.common.workspace import Options

MEASURES = ("Old", "New", "All")
DEEPLAB_OPTIONS = {"backbone": "resnet-101", "head": "deeplabv3"}
ROW_LABELS = {
    "finetune": "FT",
    "pi": "PI",
    "ewc": "EWC",
    "rw": "RW",
    "lwf": "LwF",
    "lwf-mc": "LwF-MC",
    "ilt": "ILT",
    "mib": "MiB",
    "plop": "PLOP",
    "missnet": "MiSSNet",
    "mir": "MiR",
    JOINT_ROW_KEY: "Joint",
}
ROW_OPTIONS: dict[str, Options] = {
    **{key: {"method": key, **DEEPLAB_OPTIONS} for key in ROW_LABELS},
    "mir": {"method": "mir"},
    JOINT_ROW_KEY: {"method": "finetune", "head": "upernet"},
}

# Table 1 has Old, New and All for DeepGlobe's three settings. Table 2 has All for Potsdam's three and Vaihingen's four.
_TABLE_1 = """
finetune   0.0 61.3 30.6   0.0 65.5 21.8   0.0 86.7 14.4
pi         3.2 61.0 30.5   2.7 67.4 24.3   0.4 71.7 12.4
ewc        3.0 59.0 32.1   2.2 65.9 23.5   0.4 73.0 12.5
rw         3.2 60.0 31.0   3.3 63.6 23.4   0.7 74.9 13.0
lwf       42.9 40.7 41.7  39.1 38.5 38.9  32.3 28.5 31.7
lwf-mc    57.2 46.1 51.6  48.0 43.8 46.6  42.5 44.4 42.8
ilt       49.9 45.0 47.4  45.1 46.7 45.6  42.2 49.0 43.3
mib       56.5 57.5 57.0  53.0 53.2 53.0  47.8 31.8 45.1
DisALL    60.7 50.1 55.4  54.1 51.6 53.2  51.9 55.1 52.4
PFG-TKD   65.6 54.7 60.1  56.3 65.6 59.4  55.1 66.4 57.0
missnet   63.6 62.0 62.6  61.0 62.8 61.6  56.6 43.3 54.4
CoMFormer 64.1 67.6 65.8  63.6 64.7 63.9  61.0 40.3 57.6
mir       68.8 74.1 71.5  70.8 72.4 71.3  70.3 55.7 67.9
joint     69.7 75.6 72.7  71.7 74.5 72.7  73.9 66.4 72.7
"""
_TABLE_2 = """
finetune  59.3 70.6 72.1  17.6 57.0 55.2 10.5
ewc       65.5 75.2 72.2  21.1 59.8 65.0 53.9
ILSS      65.5 65.8 63.2  55.3 56.5 65.3 54.3
mib       69.1 70.6 72.2  74.0 73.2 73.7 72.8
ilt       68.4 69.2 70.4  72.7 72.3 73.5 72.4
TANet     76.7 76.0 75.1  75.7 74.8 74.4 74.0
DisALL    77.6 77.2 76.7  74.9 74.6 74.5 74.1
PFG-TKD   77.5 77.5 77.7  75.0 74.9 74.7 74.6
missnet   75.1 71.8 72.1  64.8 58.3 56.9 53.1
CoMFormer 84.7 84.2 83.1  77.0 76.3 77.4 77.0
mir       85.5 85.6 85.4  79.2 78.7 78.6 78.4
joint     85.3 85.3 85.3  79.5 79.5 79.5 79.5
"""


def _create_comparison(
    dataset_name: str,
    cases: Sequence[str],
    paper_table: str,
    measures: Sequence[str],
    options: Options,
    skipped_column_count: int = 0,
) -> Experiment:
    return Experiment(
        name=dataset_name.lower(),
        title=f"The methods on {dataset_name}.",
        cases=cases,
        rows=parse_paper_rows(paper_table, cases, measures, ROW_OPTIONS, ROW_LABELS, skipped_column_count),
        options={"recipe": "paper", **options},
        measure=measure_mean_ious,
    )


DEEPGLOBE = _create_comparison(
    "DeepGlobe", ["3-3", "2-2-2", "1-1s"], _TABLE_1, MEASURES, {"epochs": 10, "cropping": "random"}
)
POTSDAM = _create_comparison(
    "Potsdam", ["4-1", "3-2", "2-3"], _TABLE_2, ["All"], {"epochs": 30, "cropping": "overlapping"}
)
VAIHINGEN = _create_comparison(
    "Vaihingen",
    ["4-1", "3-2", "2-3", "2-2-1"],
    _TABLE_2,
    ["All"],
    {"epochs": 100, "cropping": "overlapping"},
    skipped_column_count=len(POTSDAM.cases),
)
DUBAI = Experiment(
    name="dubai",
    title="The methods on the Dubai imagery, at a size that suits a CPU.",
    cases=["3-2", "1-1s"],
    rows=[
        *(Row(key, label, {"method": ROW_OPTIONS[key]["method"]}) for key, label in ROW_LABELS.items()),
        Row("quick", "quick", {"method": "quick"}),
    ],
    options={"backbone": "swin-t", "crop": 256, "iterations": 300},
)


def create_ablation(table_number: int, subject: str, rows: Sequence[Row]) -> Experiment:
    """Return the paper's table `table_number`, which compares `rows` on DeepGlobe 1-1s. `subject` is for the help."""
    return Experiment(
        name=f"table{table_number}",
        title=f"The MiR paper's Table {table_number}: {subject}.",
        cases=["1-1s"],
        rows=rows,
        options=DEEPGLOBE.options,
    )
