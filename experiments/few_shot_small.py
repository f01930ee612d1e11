"""The few-shot methods and EHNet's ablations on a small dataset, at a size that suits a CPU."""

from experiments.common.command import run_experiment
from experiments.common.ehnet_paper import CASES, ROW_LABELS, ROW_OPTIONS
from experiments.common.experiment import SHOT_COUNT_PLACEHOLDER, Experiment, Row
from experiments.common.measures import measure_session
from experiments.common.workspace import Options


def _adapt_options(row_key: str, **overrides: object) -> Options:
    """Return a row's options without its `epochs`, and with `overrides` in its method options.

    Options that depend on the number of shots are dropped too, so that both cases share one first step. Its
    classes are then embedded from all their tiles.
    """
    options = {name: value for name, value in ROW_OPTIONS[row_key].items() if name != "epochs"}
    method_options = {
        name: value for name, value in options.get("method_options", {}).items() if value != SHOT_COUNT_PLACEHOLDER
    }
    return options | {"method_options": method_options | overrides}


_ROWS = [
    *(Row(key, ROW_LABELS[key], _adapt_options(key)) for key in ROW_OPTIONS),
    Row("no-hyper", "without hyper-classes", _adapt_options("ehnet", hyper="none")),
    Row("no-eaus", "without EAUS", _adapt_options("ehnet", update="none")),
    *(
        Row(f"refine-{count}", f"with {count} refinements", _adapt_options("ehnet", refinements=count))
        for count in (0, 1, 2, 3, 5)
    ),
]
EXPERIMENT = Experiment(
    name="few-shot",
    title=__doc__,
    cases=CASES,
    rows=_ROWS,
    options={"backbone": "resnet-18", "crop": 160, "iterations": 200},
    measure=measure_session,
    few_shot_setting="3-2",
    seeds=range(2),
)

if __name__ == "__main__":
    run_experiment(EXPERIMENT)
