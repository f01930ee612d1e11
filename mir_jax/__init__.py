"""Add classes to a land-cover model without its old training data, then map whole scenes.

Each command of `mir` is the function of the same name here. Names are imported on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mir_jax.errors import InputError as InputError

if TYPE_CHECKING:
    from mir_jax.api.cache import cache as cache
    from mir_jax.api.demo import demo as demo
    from mir_jax.api.evaluate import evaluate as evaluate
    from mir_jax.api.export import export as export
    from mir_jax.api.init import init as init
    from mir_jax.api.inspect import inspect as inspect
    from mir_jax.api.learn import learn as learn
    from mir_jax.api.load import load as load
    from mir_jax.api.predict import predict as predict
    from mir_jax.api.report import report as report
    from mir_jax.api.train import train as train
    from mir_jax.data.dataset import open_dataset as open_dataset
    from mir_jax.data.scenes import Dataset as Dataset
    from mir_jax.inference.model import Model as Model
    from mir_jax.runtime.processes import join as join
    from mir_jax.segmenter import Segmenter as Segmenter
    from mir_jax.training.settings import create_method as create_method
    from mir_jax.training.settings import resolve_settings as resolve_settings

_API_FUNCTIONS = (
    "cache",
    "demo",
    "evaluate",
    "export",
    "init",
    "inspect",
    "learn",
    "load",
    "predict",
    "report",
    "train",
)
_MODULE_BY_NAME = {
    **{name: f"api.{name}" for name in _API_FUNCTIONS},
    "Dataset": "data.scenes",
    "Model": "inference.model",
    "Segmenter": "segmenter",
    "create_method": "training.settings",
    "join": "runtime.processes",
    "open_dataset": "data.dataset",
    "resolve_settings": "training.settings",
}
__all__ = ["InputError", *_MODULE_BY_NAME]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'mir_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mir_jax.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
