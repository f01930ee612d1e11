"""A step's initial values and relative learning rates. Every recipe has the same network and losses."""

from dataclasses import dataclass

import numpy as np

from mir_jax.config import Settings
from mir_jax.models.params import Params
from mir_jax.models.registry import HEADS, HeadSpec


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The paper's recipe or, if `tuned`, the one that the hooks of `head` define."""

    head: HeadSpec
    tuned: bool

    def initialize_params(self, params: Params, step: int, seed: int) -> Params:
        """Adjust the initial values of a step.

        Args:
            params: The result of `initialize_missing_params`.
            step: The step's number, from 1.
            seed: The seed of any random adjustment.
        """
        if not self.tuned:
            return params
        key = self.head.parameter_key
        return params | {key: self.head.apply_tuned_initialization(params[key], step, np.random.default_rng(seed))}

    def compute_rate_factors(self, params: Params, step: int) -> Params:
        """Return each subtree's multiple of the learning rate in the step number `step`, as a prefix of `params`."""
        key = self.head.parameter_key
        head_factors = {
            name: np.float32(self.head.get_tuned_rate_factor(name, step) if self.tuned else 1) for name in params[key]
        }
        return dict.fromkeys(params, np.float32(1)) | {key: head_factors}


def create_recipe(settings: Settings) -> Recipe:
    """Create the recipe that `settings` name, for their head."""
    return Recipe(head=HEADS[settings.head], tuned=settings.recipe != "paper")
