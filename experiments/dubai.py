"""Dubai 3-2: land, building and road, then vegetation and water."""

from experiments.common.command import run_experiment
from experiments.common.mir_paper import DUBAI

EXPERIMENT = DUBAI.select_case("3-2")

if __name__ == "__main__":
    run_experiment(EXPERIMENT)
