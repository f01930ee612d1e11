from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mir_jax import InputError
from mir_jax.legend import LabelScheme, Legend, create_value_table, normalize_label_code


def create_scheme(**values):
    return LabelScheme(classes={name: (value,) for name, value in values.items()})


def create_legend(*schemes):
    legend = Legend.create_empty(schemes[0])
    for scheme in schemes:
        legend = legend.add_classes([name for name in scheme.classes if name not in legend.names], scheme)
    return legend


def test_class_keeps_free_value():
    legend = create_legend(create_scheme(a=10, b=95), create_scheme(c=10, d=1))
    assert {c.name: c.value for c in legend.classes} == {"a": 10, "b": 95, "c": 2, "d": 1}


@given(st.lists(st.sets(st.sampled_from([-1, 0, 1, 2, 254, 255, 256, 70000]), min_size=1), min_size=1, max_size=4))
def test_values_never_clash_or_change(steps):
    schemes = [create_scheme(**{f"{i} {value}": value for value in sorted(step)}) for i, step in enumerate(steps)]
    first = create_legend(schemes[0])
    last = create_legend(*schemes)
    assert last.values[: len(first.values)] == first.values
    assert len({*last.values, last.nodata}) == len(last.values) + 1
    assert create_value_table(last)[: len(last.values)].tolist() == last.values


def test_similar_names_are_rejected():
    with pytest.raises(InputError, match="differ only in case or spacing"):
        create_legend(create_scheme(**{"bare soil": 1}), create_scheme(BareSoil=2))


def test_complete_legend_drops_background():
    complete_scheme = LabelScheme(classes={"a": (1,), "b": (2,)}, complete=True)
    partial_legend = Legend.create_empty(complete_scheme).add_classes(["a"], complete_scheme)
    assert partial_legend.predicts_background
    assert (
        not partial_legend.add_classes(["b"], complete_scheme)
        .add_classes(["c"], create_scheme(c=3))
        .predicts_background
    )


def test_label_codes_are_normalized():
    codes = [normalize_label_code(value) for value in (1, 1.0, "1", " 1 ", "01", "#FF00aa", "Forêt")]
    assert codes == [1, 1, 1, 1, "01", "#ff00aa", "Forêt"]


def test_channels_follow_class_ids():
    legend = create_legend(create_scheme(a=10, b=20), create_scheme(c=30))
    reordered = replace(legend, classes=legend.classes[::-1])
    assert legend.step_class_ids == ((1, 2), (3,))
    assert (reordered.names, reordered.values) == (["a", "b", "c"], [0, 10, 20, 30])
    assert reordered.create_label_table(create_scheme(c=1, a=2), unlearned_channel=0)[:3].tolist() == [0, 3, 1]
    assert reordered.add_classes(["d"], create_scheme(d=1)).classes[-1].id == 4
    with pytest.raises(InputError, match="class ids"):
        replace(legend, classes=legend.classes[1:])
