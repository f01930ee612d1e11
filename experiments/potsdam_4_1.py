"""Potsdam 4-1, from the MiR paper's Table 2."""

from experiments.common.command import run_experiment
from experiments.common.mir_paper import POTSDAM

EXPERIMENT = POTSDAM.select_case("4-1")

if __name__ == "__main__":
    run_experiment(EXPERIMENT)
