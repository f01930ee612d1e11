"""The right half of the MiR paper's Table 2: every setting on Vaihingen."""

from experiments.common.command import run_experiment
from experiments.common.mir_paper import VAIHINGEN

EXPERIMENT = VAIHINGEN

if __name__ == "__main__":
    run_experiment(EXPERIMENT)
