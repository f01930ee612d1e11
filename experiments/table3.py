"""The MiR paper's Table 3: the contribution of each component. The last two rows are not in the paper."""

from experiments.common.command import run_experiment
from experiments.common.experiment import Row, parse_paper_rows
from experiments.common.mir_paper import DEEPLAB_OPTIONS, MEASURES, create_ablation
from experiments.common.workspace import Options

_PAPER_TABLE = """
MiB-D      47.8 31.8 45.1
MiB-S      67.0 33.3 61.4
segtoken   67.7 53.0 65.3
wce        70.1 55.2 67.6
wkd        70.3 55.7 67.9
weighted   67.7 55.4 65.6
"""
_ROW_LABELS = {"segtoken": "+SegToken", "wce": "+wce", "wkd": "+wkd (MiR)", "weighted": "MiB-S +wce +wkd"}
_ROW_OPTIONS: dict[str, Options] = {
    "MiB-D": {"method": "mib", **DEEPLAB_OPTIONS},
    "MiB-S": {"method": "mib", "head": "upernet"},
    "segtoken": {"method": "mib", "method_options": {"split_background": False}},
    "wce": {"method": "mir", "confidence_weighting": "off"},
    "wkd": {"method": "mir"},
    "weighted": {"method": "mir", "head": "upernet", "method_options": {"split_background": True}},
}
_ROWS = [
    *parse_paper_rows(_PAPER_TABLE, ["1-1s"], MEASURES, _ROW_OPTIONS, _ROW_LABELS),
    Row("no-wce", "MiR without wce", {"method": "mir", "method_options": {"hard_pixels": False}}),
    Row("variant-b", "MiR, interaction block B", {"method": "mir", "head": "segtoken-b"}),
]
EXPERIMENT = create_ablation(3, "the contribution of each component", _ROWS)

if __name__ == "__main__":
    run_experiment(EXPERIMENT)
