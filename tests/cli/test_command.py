import pytest


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("prep build --dataset isic2017", "prep download isic2017"),
        ("prep build --dataset folder --source . --size 5", "--size 5 must be"),
        ("prep status --store missing", "no dermprep store"),
        ("prep download ph2", "University of Porto"),
        ("prep correct missing --out out", "does not exist"),
        ("train", "prep build"),
        ("evaluate missing", "not a run"),
        ("classify --model missing --out scores.csv", "not a classifier"),
    ],
)
def test_user_error_is_one_line_on_standard_error(run_cli, command, message):
    result = run_cli(*command.split(), status=1)
    (line,) = result.stderr.splitlines()
    assert message in line
    assert result.stdout == ""
