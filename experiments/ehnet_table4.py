"""The EHNet paper's Table 4: other ways to update the embeddings."""

from experiments.common.command import run_experiment
from experiments.common.ehnet_paper import Variant, create_ablation

_VARIANTS = {
    "no-update": Variant({"update": "none"}, 15.6, 18.7),
    "linear-old": Variant({"update": "linear", "updated": "old"}, 24.1, 23.7),
    "linear-new": Variant({"update": "linear", "updated": "new"}, 20.2, 25.6),
    "linear-all": Variant({"update": "linear", "updated": "all"}, 25.2, 27.3),
    "eaus-old": Variant({"update": "eaus", "updated": "old"}, 44.1, 34.8),
    "eaus-new": Variant({"update": "eaus", "updated": "new"}, 36.5, 47.9),
    "eaus-all": Variant({"update": "eaus", "updated": "all"}, 46.2, 49.6),
}
EXPERIMENT = create_ablation(4, "other updates of the embeddings", _VARIANTS)

if __name__ == "__main__":
    run_experiment(EXPERIMENT)
