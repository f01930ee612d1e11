"""Vaihingen 3-2, from the MiR paper's Table 2."""

from experiments.common.command import run_experiment
from experiments.common.mir_paper import VAIHINGEN

EXPERIMENT = VAIHINGEN.select_case("3-2")

if __name__ == "__main__":
    run_experiment(EXPERIMENT)
