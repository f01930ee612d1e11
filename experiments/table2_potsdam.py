"""The left half of the MiR paper's Table 2: every setting on Potsdam."""

from experiments.common.command import run_experiment
from experiments.common.mir_paper import POTSDAM

EXPERIMENT = POTSDAM

if __name__ == "__main__":
    run_experiment(EXPERIMENT)
