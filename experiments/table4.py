"""The MiR paper's Table 4: other weights on the cross-entropy and the distillation."""

from experiments.common.command import run_experiment
from experiments.common.experiment import Row
from experiments.common.mir_paper import MEASURES, ROW_LABELS, ROW_OPTIONS, create_ablation

# (method, ce_weight, distill_weight): the paper's Old, New and All
_PAPER_FIGURES = {
    ("mir", 1, 10): (68.1, 59.6, 66.7),
    ("mir", 0.5, 10): (70.3, 55.7, 67.9),
    ("mir", 0.25, 10): (68.7, 58.8, 67.1),
    ("mir", 0.5, 15): (67.8, 51.2, 65.1),
    ("mir", 0.5, 5): (68.6, 54.0, 66.2),
    ("mib", 2, 10): (42.0, 40.6, 41.8),
    ("mib", 1, 10): (47.8, 31.8, 45.1),
    ("mib", 0.5, 10): (38.6, 23.0, 36.0),
    ("mib", 1, 15): (36.1, 33.0, 35.6),
    ("mib", 1, 5): (41.6, 41.8, 41.6),
}
_ROWS = [
    Row(
        f"{method}-{ce_weight}-{distill_weight}",
        f"{ROW_LABELS[method]}, ce {ce_weight}, kd {distill_weight}",
        {**ROW_OPTIONS[method], "method_options": {"ce_weight": ce_weight, "distill_weight": distill_weight}},
        {"1-1s": dict(zip(MEASURES, figures, strict=True))},
    )
    for (method, ce_weight, distill_weight), figures in _PAPER_FIGURES.items()
]
EXPERIMENT = create_ablation(4, "other weights on the losses", _ROWS)

if __name__ == "__main__":
    run_experiment(EXPERIMENT)
