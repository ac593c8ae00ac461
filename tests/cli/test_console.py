import click
import pytest

from dermprep.cli.console import format_as_options
from dermprep.cli.prep import build_store


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("`size=8`", "--size 8"),
        ("`lesion='dark'`", "--lesion dark"),
        ("`lesion='#ff0000'`", "--lesion '#ff0000'"),
        ("`columns='patient=NAME'`", "--columns patient=NAME"),
        ("`overwrite=True`", "--overwrite"),
        ("`flips=False`", "--no-flips"),
        ("`group_by=`", "--group-by"),
        ("`prep build --columns group=none`", "`prep build --columns group=none`"),
    ],
)
def test_keyword_argument_is_formatted_as_option(message, expected):
    assert format_as_options(message) == expected


def test_keyword_takes_spelling_of_current_command():
    with click.Context(build_store):
        assert format_as_options("`channels=`") == "--channel"
