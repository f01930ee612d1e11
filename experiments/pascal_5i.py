"""PASCAL-5i with 1 and 5 shots: the EHNet paper's Table 1."""

from experiments.common.command import run_experiment
from experiments.common.ehnet_paper import PASCAL

EXPERIMENT = PASCAL

if __name__ == "__main__":
    run_experiment(EXPERIMENT)
