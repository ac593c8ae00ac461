"""A small table of cases, and its images."""

from tests.helpers import write_pair

ROWS = [
    ["image_id", "dx", "lesion_id", "patient_id", "age", "skin type"],
    ["IMG_001", "nevus", "L1", "", "45", "II"],
    ["IMG_002", "melanoma", "L1", "patient_7", "", "=IV"],
    ["IMG_003", "nevus", "", "patient_7", "61.5", "None"],
    ["IMG_004", "nevus", "", "", "8", "I"],
]


def write_case_images(directory="data"):
    for number in range(1, 5):
        write_pair(f"{directory}/images/IMG_00{number}.jpg", f"{directory}/masks/IMG_00{number}.png", number)


def format_csv(rows, delimiter=","):
    return "\r\n".join(delimiter.join(row) for row in rows)
