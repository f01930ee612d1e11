"""The MiR paper's Table 7: SegTokens on other segmentation models."""

from experiments.common.command import run_experiment
from experiments.common.experiment import parse_paper_rows
from experiments.common.mir_paper import MEASURES, create_ablation

_PAPER_TABLE = """
CoMFormer  61.0 40.3 57.6
pspnet     60.5 44.1 57.8
deeplabv3  60.3 51.8 58.9
mir        70.3 55.7 67.9
"""
_ROW_LABELS = {"pspnet": "MiR on PSPNet", "deeplabv3": "MiR on DeepLab-v3", "mir": "MiR"}
_ROW_OPTIONS = {
    "pspnet": {"method": "mir", "backbone": "resnet-50", "head": "segtoken-pspnet"},
    "deeplabv3": {"method": "mir", "backbone": "resnet-101", "head": "segtoken-deeplabv3"},
    "mir": {"method": "mir", "head": "segtoken"},
}
_ROWS = parse_paper_rows(_PAPER_TABLE, ["1-1s"], MEASURES, _ROW_OPTIONS, _ROW_LABELS)
EXPERIMENT = create_ablation(7, "other segmentation models", _ROWS)

if __name__ == "__main__":
    run_experiment(EXPERIMENT)
