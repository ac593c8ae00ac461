"""The names in `__all__` can be introspected, as editors, IPython and Sphinx do."""

import inspect

import pytest

from dermprep import model, pipeline

PUBLIC_OBJECTS = {
    f"{package.__name__}.{name}": getattr(package, name) for package in (pipeline, model) for name in package.__all__
}
PUBLIC_FUNCTIONS = {name: value for name, value in PUBLIC_OBJECTS.items() if inspect.isfunction(value)}


@pytest.mark.parametrize("function", PUBLIC_FUNCTIONS.values(), ids=PUBLIC_FUNCTIONS)
def test_signature_names_and_annotates_every_keyword(function):
    for parameter in inspect.signature(function).parameters.values():
        assert parameter.kind is not parameter.VAR_KEYWORD
        assert parameter.annotation is not parameter.empty


@pytest.mark.parametrize("value", PUBLIC_OBJECTS.values(), ids=PUBLIC_OBJECTS)
def test_docstring_has_example(value):
    assert ">>>" in inspect.getdoc(value)
