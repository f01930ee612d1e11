"""Dubai, one class at a time."""

from experiments.common.command import run_experiment
from experiments.common.mir_paper import DUBAI

EXPERIMENT = DUBAI.select_case("1-1s")

if __name__ == "__main__":
    run_experiment(EXPERIMENT)
