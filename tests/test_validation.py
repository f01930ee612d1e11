from dataclasses import dataclass
from typing import NotRequired, TypedDict

import pytest

from mir_jax import InputError
from mir_jax.validation import parse_record


class Scores(TypedDict):
    accuracy: float
    note: NotRequired[str]


class Training(TypedDict, total=False):
    scores: Scores


@dataclass(frozen=True)
class Step:
    seed: int
    training: Training | None = None


@dataclass(frozen=True)
class Run:
    steps: list[Step]
    steps_by_name: dict[str, Step] | None = None


def test_nested_records_are_built():
    training = {"scores": {"accuracy": 1.5}}
    assert parse_record(Run, {"steps": [{"seed": 1, "training": training}]}, "run.json") == Run([Step(1, training)])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"step": []}, "Unknown key 'step'. Did you mean 'steps'\\? Choose from: steps, steps_by_name."),
        ({"steps": [{"seed": 1}, {"sed": 1}]}, "steps #2: Unknown key 'sed'. Did you mean 'seed'"),
        ({"steps": [], "steps_by_name": {"a": {"sed": 1}}}, "steps_by_name a: .* Did you mean 'seed'"),
        ({"steps": [{"seed": 1, "training": {"scores": {"accuracy": 1, "notes": ""}}}]}, ".* Did you mean 'note'"),
        ({"steps": [{}]}, "steps #1 seed: Field required."),
        ({"steps": [{"seed": "x"}]}, "steps #1 seed: .* integer, not 'x'."),
        ({"steps": {"seed": 1}}, r"write \[\[steps\]\]"),
    ],
)
def test_error_names_key_and_fix(data, message):
    with pytest.raises(InputError, match=f"^run.json: {message}"):
        parse_record(Run, data, "run.json")
