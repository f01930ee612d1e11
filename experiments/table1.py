"""The MiR paper's Table 1: every setting on DeepGlobe."""

from experiments.common.command import run_experiment
from experiments.common.mir_paper import DEEPGLOBE

EXPERIMENT = DEEPGLOBE

if __name__ == "__main__":
    run_experiment(EXPERIMENT)
