import dataclasses
import os
import signal
from functools import partial
from pathlib import Path

import filelock
import flax.linen as nn
import jax
import pytest
from hypothesis import settings

import mir_jax
from mir_jax.data.synthetic import write_dataset
from mir_jax.models.heads.classifier import ClassifierHead
from mir_jax.models.heads.decoders import Decoder
from mir_jax.models.registry import HEADS
from mir_jax.runtime import sharding
from tests.files import NANO

# Compilation takes most of the tests' time, and these flags save a quarter of it. Subprocesses inherit them.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with SIGINT ignored.
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def session_directory(tmp_path_factory):
    """A temporary directory that all xdist workers share."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory


@pytest.fixture(scope="session", autouse=True)
def cache(session_directory):
    """Use a temporary cache, which workers and subprocesses share, so that each program compiles once."""
    os.environ.setdefault("MIR_CACHE", str(session_directory / "cache"))
    jax.config.update("jax_compilation_cache_dir", str(Path(os.environ["MIR_CACHE"], "compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture(scope="session")
def real_data():
    directory = Path(os.environ.get("MIR_TEST_DATA", "/nonexistent"))
    if not directory.is_dir():
        pytest.skip("MIR_TEST_DATA does not name the directory of real imagery")
    return directory.absolute()


@pytest.fixture(scope="session")
def shared(cache, session_directory):
    """`shared(name, create)` returns a directory that one worker fills with `create(directory)`, and all then read."""

    def get_directory(name, create):
        with filelock.FileLock(session_directory / f"{name}.lock"):
            if not (session_directory / f"{name}.done").exists():
                create(session_directory / name)
                (session_directory / f"{name}.done").touch()
        return session_directory / name

    return get_directory


@pytest.fixture(scope="session")
def dataset(shared):
    """Generated scenes of field, forest, water and village."""
    return shared("dataset", lambda directory: write_dataset(directory, 256, train=4, val=1, test=2))


@pytest.fixture(scope="session")
def run(shared, dataset):
    """Two steps of two classes, trained long enough to be accurate."""
    return shared("run", lambda out: mir_jax.train(dataset, out, setting="2-2", iterations=150, **NANO))


@pytest.fixture(scope="session")
def model(run):
    return mir_jax.load(run, precision="float32")


@pytest.fixture
def unoptimised(monkeypatch):
    """Compile without optimization, for runs of a few iterations."""
    monkeypatch.setattr(sharding, "_get_compiler_options", lambda _: {"xla_backend_optimization_level": 0})


class OneLayerDecoder(Decoder):
    @nn.compact
    def __call__(self, maps):
        return self.apply_convolution("merge", 1, maps[0])


@pytest.fixture
def shallow(monkeypatch, unoptimised):
    """`shallow(kind)` registers a head on the first stage alone and returns its name, for tests of other code."""

    def register_head(kind="linear"):
        module = partial(ClassifierHead, decoder=OneLayerDecoder, cosine=kind == "cosine")
        spec = dataclasses.replace(HEADS["deeplabv3"], module=module, kind=kind, stride=4, stages=1)
        monkeypatch.setitem(HEADS, f"shallow-{kind}", spec)
        return f"shallow-{kind}"

    return register_head
