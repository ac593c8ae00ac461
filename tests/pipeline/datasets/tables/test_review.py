import pytest

from dermprep.pipeline import DermprepError
from dermprep.pipeline.datasets.tables.review import Decision, MaskKey, apply_decisions, read_decisions
from tests.helpers import write_file

HEADER = "id,decision,image_digest,mask_digest\n"
DIGESTS = f"xxh3:{'1' * 16},xxh3:{'2' * 16}"


@pytest.mark.parametrize(("text", "expected"), [("Accepted", "accepted"), ("rejected", "rejected"), ("", "undecided")])
def test_repeated_rows_give_one_decision(text, expected):
    path = write_file("review.csv", HEADER + f"a,{text},{DIGESTS}\n" * 2)
    assert read_decisions(path) == [Decision("a", expected, "1" * 16, ("2" * 16,))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,decision\na,accepted", "must have the columns id, decision, image_digest, mask_digest"),
        (f"{HEADER}a,maybe,{DIGESTS}", "line 2: the decision 'maybe'"),
        (f"{HEADER}a,accepted,,", "line 2: a lacks a valid image_digest"),
        (f"{HEADER}a,accepted,{DIGESTS}\na,rejected,{DIGESTS}", "line 3: a is rejected here, and accepted above"),
    ],
)
def test_invalid_table_is_refused(text, message):
    with pytest.raises(DermprepError, match=message):
        read_decisions(write_file("review.csv", text))


def test_missing_file_is_reported():
    with pytest.raises(DermprepError, match=r"`review='absent\.csv'` is not a file"):
        read_decisions("absent.csv")


@pytest.mark.parametrize(
    ("values", "is_kept"),
    [([], True), (["undecided"], False), (["rejected"], False), (["accepted", "rejected"], False)],
)
def test_acceptance_is_kept_unless_mask_is_listed_otherwise(values, is_kept):
    key = MaskKey("image", "mask")
    decisions = [Decision(f"copy {index}", value, "image", ("mask",)) for index, value in enumerate(values)]
    assert (key in apply_decisions([key], decisions)) == is_kept
