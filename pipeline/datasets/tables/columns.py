"""What a column's name says about its role, and the `columns` option that overrides it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from dermprep.pipeline.datasets.groups import PATIENT
from dermprep.pipeline.datasets.names import tokenize_name

ExplicitColumns = Mapping[str, str]  # the `columns` option: for each role, a name, ``A+B`` or ``none``

LESION = "lesion"
GROUP = "group"
GROUP_ROLES = (PATIENT, LESION, GROUP)

_FILE = r"(path|file|filename|name)?"
IMAGE_PATH_NAME = rf"(image|img|photo)s?{_FILE}|file(name|path)?|path"
IMAGE_ID_NAME = r"(image|img|photo|picture|file|isic)(id|no|number)"
GENERIC_ID_NAME = r"id|name"
MASK_NAME = rf"(mask|segmentation|groundtruth|gt|seg|outline)s?{_FILE}"
SPLIT_NAME = r"(data|dataset)?(split|subset|partition)(name)?|set"
LABEL_NAME = r"label|diagnosis|class|dx|diagnostic"
_ANY_ROLE_NAME = "|".join([IMAGE_PATH_NAME, IMAGE_ID_NAME, GENERIC_ID_NAME, MASK_NAME, SPLIT_NAME, LABEL_NAME])

_ENTITIES = {
    PATIENT: r"patient|patienten|paciente|paziente|pacjent|pacient|pat|pt|subject|subj|sujet|participant|proband"
    r"|person|individual|donor|mrn|pid|患者|病人|환자|пациент",
    LESION: r"lesion",
    "case": r"case",
    GROUP: r"group",
}
_IDENTIFIER = (
    r"(id|uid|uuid|guid|identifier|no|nr|num|number|nummer|numero|name|code|key|ref|hash|idx|index|pseudonym|kennung)s?"
)
_QUALIFIER = r"anon|anonymous|anonymi[sz]ed|hashed|unique|study|clinic|hospital|original|isic"
# Properties that unrelated patients share. A column with such a word in its name is not an identifier.
_ATTRIBUTE = re.compile(
    r"age|alter|edad|idade|eta|years?|months?|weeks?|days?|dates?|datum|fecha|time|timestamp|dob|born|birth\w*|duration"
    r"|sex|gender|race|ethnicity|skin|tone|fit[sz]patrick|fst|country|city|zip|postal|postcode|occupation|background"
    r"|sites?|lo[ck]a\w+|anatom\w*|regions?|body|area|laterality|position|view"
    r"|size|diam\w*|width|height|length|depth|thick\w*|breslow|weight|bmi|mm|cm|px|pixels?|x|y|w|h|[xy]m(in|ax)"
    r"|resolution|magnification|zoom|count|total|score|grade|stage|level|rating|scale|quality|confidence|prob\w*"
    r"|(photo)?type|modality|device|camera|scanner|model|version|format|source|dataset|collection|cent(er|re)|institution"
    r"|annotator|rater|reader|observer|doctor|physician|clinician|dermatologist|pathologist|photographer|operator"
    r"|diag\w*|dx|disease|condition|finding|label|class|category|icd|snomed|target|histo\w*|patholog\w*|treatment"
    r"|medication|symptoms?|colou?r|status|notes?|comments?|remarks?|description|attribution|licen[cs]e|url"
    r"|fold|split|batch|tfrecord|frame"
)


def resolve_columns(header: Sequence[str], expression: str) -> list[str]:
    """Return the columns of `header` that ``A`` or ``A+B`` names, in any case. Returns [] unless all exist."""
    names = {name.casefold(): name for name in reversed(header)}
    for parts in ([expression.casefold()], [part.strip() for part in expression.casefold().split("+")]):
        if names.keys() >= set(parts):
            return [names[part] for part in parts]
    return []


def normalize_name(name: str) -> str:
    """Return the letters of a column name, in lower case."""
    return "".join(filter(str.isalpha, name.lower()))


def _get_name_variants(name: str) -> list[str]:
    """Return the normalized name, and the same without a remark in brackets or a prefix such as ``meta.clinical.``."""
    bare = re.sub(r"[(\[].*?[)\]]", "", name)
    return [normalize_name(name), normalize_name(bare), normalize_name(re.split(r"[.:/](?=\w)", bare)[-1])]


def filter_by_name(names: Iterable[str], pattern: str) -> list[str]:
    """Return the names that match `pattern`. Those that match exactly come before those with a remark or a prefix."""
    matches = [name for name in names if any(re.fullmatch(pattern, variant) for variant in _get_name_variants(name))]
    return sorted(matches, key=lambda name: not re.fullmatch(pattern, normalize_name(name)))


@lru_cache(1024)
def get_entity_type(name: str) -> str:
    """Return what a column identifies according to its name: patient, lesion, case or group. Otherwise ""."""
    for entity_type, entity in _ENTITIES.items():
        whole_name = rf"({_QUALIFIER})*({_IDENTIFIER})?({entity})({_QUALIFIER})*({_IDENTIFIER})*"
        if re.fullmatch(whole_name, normalize_name(name)):
            return entity_type
        phrase = rf"\b(({entity})( s)? ?{_IDENTIFIER}|{_IDENTIFIER} (of|d[eou]|del) ({entity}))\b"
        has_entity_phrase = filter_by_name([name], whole_name) or re.search(phrase, " ".join(tokenize_name(name)))
        if has_entity_phrase and not is_attribute_name(re.split(r"\.(?=\w)", name)[-1]):
            return entity_type
    return ""


def is_attribute_name(name: str) -> bool:
    return any(map(_ATTRIBUTE.fullmatch, tokenize_name(name)))


def is_identifier_name(name: str) -> bool:
    return any(re.fullmatch(_IDENTIFIER, word) for word in tokenize_name(name))


def count_known_names(cells: Iterable[str]) -> int:
    """Count the cells that name a role. Values such as ``IMG_0001`` or ``patient_7`` end in a digit, and do not."""
    names = [cell for cell in cells if cell and not re.search(r"\d(\.\w+)?$|[/\\]", cell)]
    return len({*filter_by_name(names, _ANY_ROLE_NAME), *filter(get_entity_type, names)})
