import uuid

import pytest

from mir_jax import InputError
from mir_jax.data.class_fields import choose_class_field

NAMES = ["water", "soil", "water", "soil"]
NOISE = {
    "fid": [1, 2, 3, 4],
    "Shape_Area": [10, 10, 30, 30],
    "ndvi": [0.5, 0.5, 0.2, 0.2],
    "on": ["2020-01-02", "2021-01-02"] * 2,
}


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"name": NAMES}, "name"),
        ({"name": ["water", "soil", "road", "crop"]}, "name"),
        ({"name": ["water"] * 4}, "name"),
        ({"Klasse": NAMES, "Autor": ["a", "b", "a", "b"]}, "Klasse"),
        ({"地类": ["森林", "水", "水", "水"], "source": ["survey"] * 4}, "地类"),
        ({"id": [1, 2, 1, 2]}, "id"),
        ({"code": [10.0, 20.0, 30.0, 40.0]}, "code"),
        ({"crop": [0, 1, 1, 0]}, "crop"),
        ({"class_id": [1, 2, 1, 2], "class_name": NAMES}, "class_name"),
        ({"class": ["forest"] * 4, "note": list("abcd")}, "class"),
        ({"objectType": ["annotation"] * 4, "name": NAMES}, "name"),
        ({"Name": NAMES, "tessellate": [1, -1, 1, 1], "fill": ["#ff0000", "#00ff00"] * 2}, "Name"),
        ({}, None),
        ({"osm_id": [7, 8, 9, 11], "ref": ["B1", "B2", "B3", "B4"], "height": [3, 3, 6, 6]}, None),
        ({"key": [str(uuid.UUID(int=7**power)) for power in range(40, 44)]}, None),
        (
            {"building": ["yes"] * 4, "name": ["Inn", "", None, ""], "source": ["x"] * 4, "truncated": [0, 1, 0, 0]},
            None,
        ),
    ],
)
def test_class_field_is_inferred(columns, expected):
    assert choose_class_field("a.gpkg", NOISE | columns)[0] == expected


def test_ambiguous_fields_are_listed():
    with pytest.raises(InputError, match=r"--field: 'name' \('water', 'soil'\); 'plot' \(1, 2\)\. .* --field none"):
        choose_class_field("a.gpkg", NOISE | {"name": NAMES, "plot": [1, 1, 2, 2]})
