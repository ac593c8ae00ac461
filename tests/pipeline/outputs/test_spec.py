import re

import pytest

from dermprep.pipeline import DermprepError
from dermprep.pipeline.outputs.spec import Parameters, choose_parameters


@pytest.mark.parametrize(("name", "value"), [("size", 8), ("resample", "cubic"), ("angle", 361), ("unannotated", "x")])
def test_invalid_parameter_error_has_name_and_value(name, value):
    with pytest.raises(DermprepError, match=re.escape(f"`{name}={value!r}` must be")):
        choose_parameters({"dataset": "folder", name: value}, None, "store.zarr")


def test_immutable_parameter_cannot_change():
    with pytest.raises(DermprepError, match="`size=` is 128 there and 64 here"):
        choose_parameters({"size": 64}, Parameters("folder"), "store.zarr")


@pytest.mark.parametrize(("requested", "expected"), [(None, "dark"), ("bright", "bright"), ("auto", None)])
def test_mutable_parameter_is_kept_replaced_or_cleared(requested, expected):
    assert choose_parameters({"lesion": requested}, Parameters("folder", lesion="dark"), "a").lesion == expected


@pytest.mark.parametrize(("recorded", "requested"), [("lesion", "classes"), ("classes", "lesion")])
def test_class_selection_replaces_the_recorded_one(recorded, requested):
    parameters = choose_parameters({requested: "1,2"}, Parameters("folder", **{recorded: "all"}), "a")
    assert (getattr(parameters, recorded), getattr(parameters, requested)) == (None, "1,2")
