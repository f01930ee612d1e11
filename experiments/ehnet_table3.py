"""The EHNet paper's Table 3: each embedding removed, updated or kept."""

from experiments.common.command import run_experiment
from experiments.common.ehnet_paper import Variant, create_ablation

_VARIANTS = {
    "no-category": Variant({"hyper": "updated", "category": "none"}, 22.7, 25.3),
    "no-hyper-class": Variant({"hyper": "none"}, 35.3, 30.6),
    "both-updated": Variant({"hyper": "updated"}, 41.6, 46.4),
    "hyper-class-updated": Variant({"hyper": "updated", "category": "kept"}, 45.4, 44.9),
    "category-updated": Variant({}, 46.2, 49.6),
}
EXPERIMENT = create_ablation(3, "each embedding removed, updated or kept", _VARIANTS)

if __name__ == "__main__":
    run_experiment(EXPERIMENT)
