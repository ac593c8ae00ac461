"""Which columns group images, detected by name and by content."""

import random

import pytest

from dermprep.pipeline import DermprepError
from tests.pipeline.datasets.helpers import (
    find_leaked_groups,
    get_group_columns,
    get_patient,
    plan_source,
    write_columns,
    write_placeholder_images,
    write_workbook,
)

NAMES = ["Ada", "Ben", "Cleo", "Dev", "Eli", "Fay", "Gus", "Hana", "Ivo", "Jo", "Kai", "Lea"]
SITES = ["back", "left arm", "scalp", "chest", "lower leg", "neck", "ear", "hand", "foot", "abdomen", "nose", "thigh"]


def format_patient(index):
    return f"P{get_patient(index)}"


def format_first_row_only(index):
    return "" if index % 4 else format_patient(index)


@pytest.mark.parametrize(
    "name",
    [
        "Patient ID (anonymised)",
        "meta.clinical.patient_id",
        "Hashed patient identifier v2",
        "Patienten-Nr.",
        "id do paciente",
        "Subject [de-identified]",
        "record_id",
    ],
)
def test_identifier_name_groups_plain_numbers(name):
    write_columns({name: get_patient})
    assert find_leaked_groups(plan_source()) == []


@pytest.mark.parametrize("template", ["K{:04}", "{:04}", "2021-{:05}", "a3f{:02x}9bc1"])
@pytest.mark.parametrize("name", ["wer", ""])
def test_repeating_codes_group_under_any_name(name, template):
    write_columns({name: lambda index: template.format(get_patient(index))})
    assert find_leaked_groups(plan_source()) == []


@pytest.mark.parametrize("get_value", [get_patient, lambda index: NAMES[index % 12], lambda index: 100 + index % 12])
def test_repeating_numbers_or_words_under_unknown_name_are_refused(get_value):
    write_columns({"wer": get_value})
    with pytest.raises(DermprepError, match=r"`columns='patient=wer'`.*`columns='group=none'`"):
        plan_source()


@pytest.mark.parametrize(("columns", "expected"), [("patient=wer", ["wer"]), ("group=none", [])])
def test_columns_option_resolves_ambiguous_identifier(columns, expected):
    write_columns({"wer": get_patient})
    assert get_group_columns(plan_source(columns=columns)) == expected


def test_unnamed_patient_column_is_found_beside_lesion_ids():
    write_columns({"lesion_id": lambda index: f"L{index // 2}", "akte": format_patient})
    assert find_leaked_groups(plan_source()) == []


@pytest.mark.parametrize(
    ("name", "get_value"),
    [
        ("age", lambda index: 30 + get_patient(index)),
        ("patient_age", lambda index: 30 + get_patient(index)),
        ("site_id", lambda index: f"S{get_patient(index)}"),
        ("taken", lambda index: f"2021-03-{1 + get_patient(index):02}"),
        ("taken", lambda index: f"{1 + get_patient(index)}/3/2021"),
        ("where", lambda index: SITES[get_patient(index)]),
        ("itch", lambda index: random.Random(index).randrange(11)),
        ("darkness", lambda index: random.Random(index).randrange(200)),
        ("melanin", lambda index: 0.125 + get_patient(index)),
        ("uid", lambda index: f"U{index}"),
        ("group", lambda index: ("control", "treated")[index % 2]),
        ("lesion", lambda index: ("nevus", "melanoma", "keratosis")[index % 3]),
    ],
)
def test_attribute_column_is_not_a_group(name, get_value):
    write_columns({name: get_value})
    assert get_group_columns(plan_source()) == []


def test_study_arms_beside_patients_do_not_merge_patients():
    write_columns({"patient": format_patient, "group": lambda index: "ABC"[get_patient(index) % 3]})
    assert {row.group_keys for row in plan_source().rows} == {(f"patient:p{patient}",) for patient in range(12)}


def test_explicit_coarse_group_column_is_used():
    def get_clinic(index):
        return "ABCDEF"[max(0, index // 6 - 2)]

    write_columns({"patient_id": lambda index: index // 2, "clinic": get_clinic})
    assert find_leaked_groups(plan_source(columns="group=clinic"), get_clinic) == []


def test_explicit_two_valued_group_column_is_used():
    write_columns({"group": lambda index: "AB"[index % 2]})
    assert find_leaked_groups(plan_source(columns="group=group"), lambda index: index % 2) == []


def test_ids_that_differ_in_punctuation_are_one_patient():
    write_columns(
        {"patient": lambda index: ("P-{:03}", "p{}", "P_{:02}", "P {}")[index % 4].format(get_patient(index))}
    )
    assert find_leaked_groups(plan_source()) == []


@pytest.mark.parametrize("continuation", ["", '"', "ditto"])
def test_id_on_first_row_only_keeps_patient_in_one_split(continuation):
    write_columns({"patient_id": lambda index: format_first_row_only(index) or continuation})
    assert find_leaked_groups(plan_source()) == []


@pytest.mark.parametrize(("option", "expected"), [("previous", 0), ("ungrouped", 36)])
def test_blank_groups_option_sets_blank_policy(option, expected):
    write_columns({"patient_id": format_first_row_only})
    assert len(plan_source(blank_groups=option).without_group) == expected


def test_missing_ids_among_repeated_ones_give_no_group():
    write_columns({"patient_id": lambda index: "" if get_patient(index) % 3 == 1 else format_patient(index)})
    assert sum(not row.group_keys for row in plan_source().rows) == 16


@pytest.mark.parametrize(
    ("get_value", "message"),
    [
        (lambda index: format_patient(index) * (index % 4 == 3), "never repeats.*`blank_groups='previous'`"),
        (lambda index: "", "blank on every row.*`blank_groups='ungrouped'`"),
        (lambda index: format_patient(index) if index else "#REF!", "line 2: patient_id is the spreadsheet error"),
    ],
)
def test_suspicious_group_column_is_refused(get_value, message):
    write_columns({"patient_id": get_value})
    with pytest.raises(DermprepError, match=message):
        plan_source()


def test_formula_without_cached_value_is_refused():
    write_placeholder_images(2)
    write_workbook({"cases": [["image", "patient_id"], ["im000", "P1"], ["im001", "=B2"]]})
    with pytest.raises(DermprepError, match="line 3: patient_id is a formula with no cached value"):
        plan_source()


def test_build_prints_count_of_images_without_group(run_cli):
    write_columns({"patient_id": lambda index: format_patient(index) if index < 41 and index != 40 else ""})
    output = run_cli("prep", "build", "--dataset", "folder", "--source", "data", "--dry-run").stdout
    assert "8 images have no group" in output
