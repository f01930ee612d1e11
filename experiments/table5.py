"""The MiR paper's Table 5: other orders of DeepGlobe's classes."""

from dataclasses import replace

from experiments.common.command import run_experiment
from experiments.common.experiment import parse_paper_rows
from experiments.common.mir_paper import MEASURES, ROW_LABELS, ROW_OPTIONS, create_ablation

_PAPER_TABLE = """
123456  70.3 55.7 67.9
265431  64.0 79.2 66.5
654321  64.6 79.0 67.0
416253  73.2 40.1 67.7
joint   73.9 66.4 72.7
"""
*_ORDER_ROWS, _JOINT_ROW = parse_paper_rows(_PAPER_TABLE, ["1-1s"], MEASURES, ROW_OPTIONS, ROW_LABELS)
_MIR_ROWS = [
    replace(row, label=f"MiR {row.key}", options=ROW_OPTIONS["mir"], class_order=list(map(int, row.key)))
    for row in _ORDER_ROWS
]
EXPERIMENT = create_ablation(5, "other orders of the classes", [*_MIR_ROWS, _JOINT_ROW])

if __name__ == "__main__":
    run_experiment(EXPERIMENT)
