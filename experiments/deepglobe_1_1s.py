"""DeepGlobe 1-1s, from the MiR paper's Table 1."""

from experiments.common.command import run_experiment
from experiments.common.mir_paper import DEEPGLOBE

EXPERIMENT = DEEPGLOBE.select_case("1-1s")

if __name__ == "__main__":
    run_experiment(EXPERIMENT)
