"""The EHNet paper's Table 5: the number of refinements."""

from experiments.common.command import run_experiment
from experiments.common.ehnet_paper import Variant, create_ablation

_PAPER_FIGURES = [(42.7, 45.7), (44.1, 46.9), (45.0, 48.6), (45.7, 49.5), (46.2, 49.6), (46.4, 48.6)]
_VARIANTS = {str(count): Variant({"refinements": count}, *figures) for count, figures in enumerate(_PAPER_FIGURES)}
EXPERIMENT = create_ablation(5, "the number of refinements", _VARIANTS)

if __name__ == "__main__":
    run_experiment(EXPERIMENT)
