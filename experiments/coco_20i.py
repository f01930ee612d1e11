"""COCO-20i with 1 and 5 shots: the EHNet paper's Table 2."""

from experiments.common.command import run_experiment
from experiments.common.ehnet_paper import COCO

EXPERIMENT = COCO

if __name__ == "__main__":
    run_experiment(EXPERIMENT)
