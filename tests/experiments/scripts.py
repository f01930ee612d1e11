"""Every script that defines an `EXPERIMENT`, by module name."""

import importlib
import pkgutil

import experiments

_MODULES = [importlib.import_module(info.name) for info in pkgutil.iter_modules(experiments.__path__, "experiments.")]
EXPERIMENTS = {module.__name__: module.EXPERIMENT for module in _MODULES if hasattr(module, "EXPERIMENT")}
