"""Each command's options agree with the signature of its Python function."""

import inspect
import re

import click
import pytest
from numpydoc.docscrape import NumpyDocString

from dermprep import model, pipeline
from dermprep.cli.main import dermprep

FUNCTIONS_BY_COMMAND = {
    "prep build": [pipeline.build],
    "train": [model.train],
    "evaluate": [model.evaluate],
    "compare": [model.compare],
    "calibrate": [model.calibrate],
    "predict": [model.predict],
    "export": [model.export],
    "share": [model.share],
    "embed": [model.embed],
    "classify": [model.classify, model.apply_classifier],
    "audit": [model.audit],
}
PYTHON_ONLY_NAMES = {"client", "on_epoch", "progress"}
CLI_ONLY_NAMES = {"as_json"}


def get_cli_parameters(command_name):
    command = dermprep
    for name in command_name.split():
        command = command.commands[name]
    return {parameter.name: parameter for parameter in command.params if parameter.name not in CLI_ONLY_NAMES}


def get_python_defaults(function):
    parameters = inspect.signature(function).parameters
    return {name: parameter.default for name, parameter in parameters.items() if name not in PYTHON_ONLY_NAMES}


def get_help_default(option):
    """Return the text that --help gives as the default of `option`, or None."""
    if option.show_default:
        return option.default[0]
    match = re.search(r"\[default: (.*)]", option.help)
    return match and match[1]


def get_parameter_description(function, name):
    entries = NumpyDocString(inspect.getdoc(function))["Parameters"]
    return next(" ".join([entry.type, *entry.desc]) for entry in entries if name in entry.name.split(", "))


@pytest.mark.parametrize(("command_name", "functions"), FUNCTIONS_BY_COMMAND.items(), ids=FUNCTIONS_BY_COMMAND)
class TestAgreementWithSignature:
    def test_parameter_names_are_equal(self, command_name, functions):
        python_names = {name for function in functions for name in get_python_defaults(function)}
        assert get_cli_parameters(command_name).keys() == python_names

    def test_help_gives_default_of_signature(self, command_name, functions):
        options = get_cli_parameters(command_name)
        expected = {
            name: str(default)
            for name, default in get_python_defaults(functions[0]).items()
            if type(default) in (str, int, float)
        }
        assert {name: get_help_default(options[name]) for name in expected} == expected

    def test_omitted_flag_is_not_true_in_python(self, command_name, functions):
        assert not [name for name, default in get_python_defaults(functions[0]).items() if default is True]

    def test_numeric_help_default_is_in_docstring_if_signature_has_none(self, command_name, functions):
        defaults = get_python_defaults(functions[0])
        for name, option in get_cli_parameters(command_name).items():
            if isinstance(option, click.Option) and name in defaults and defaults[name] is None:
                help_default = get_help_default(option) or ""
                if help_default.isdigit():
                    assert help_default in re.findall(r"\d+", get_parameter_description(functions[0], name)), name


@pytest.mark.parametrize(
    "command", ["prep build --dataset folder --source a --source b", "evaluate run --store=a --store b"]
)
def test_repeated_single_value_option_is_refused(run_cli, command):
    assert "takes one value, and was given a and b" in run_cli(*command.split(), status=2).stderr
