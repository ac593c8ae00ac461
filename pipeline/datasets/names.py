"""Recognizing splits and diagnoses in free text, such as directory names, column names and labels."""

import re
from collections.abc import Iterable
from functools import lru_cache

SPLITS = ("train", "validation", "test")
DEFAULT_SPLIT_FRACTIONS = {"train": 0.7, "validation": 0.1, "test": 0.2}
TRAIN_VALIDATION_FRACTIONS = {"train": 0.9, "validation": 0.1}  # for a dataset with an official test split
SPLIT_ALIASES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}

_SPLIT_AFFIX = r"data|datasets?|sets?|split|subset|part|dir|folder|files?|images?|imgs?|photos?"
_SPLIT_WORD = re.compile(rf"(?:{_SPLIT_AFFIX})?({'|'.join(SPLIT_ALIASES)})(?:{_SPLIT_AFFIX})*")
_STOP_WORD = re.compile(rf"{_SPLIT_AFFIX}|v|\d+")
_HOLDOUT_NAME = re.compile(r"ho?e?ldout|eval(uation)?")

_UNKNOWN = re.compile(
    r"|unknown|unk|unlabell?ed|undiagnosed|undetermined|unspecified|unclear|uncertain|unsure|indeterminate.*"
    r"|inconclusive|missing|pending|tbd|n a|na|nan|none|null|no (diagnosis|label|data|biopsy)"
    r"|not (known|available|given|biopsied|specified)"
)
_UNCERTAINTY = re.compile(
    r"\b(suspect\w*|suspicious|possibl[ey]|probabl[ey]|likely|query|rule|r o|exclude\w*|vs|versus|or|history|mimic\w*"
    r"|like|resembl\w*|simulat\w*|no|not|non|negative|without|free)\b"
)
_MELANOMA = re.compile(r"\b(\w*melanom[ae]?s?|lentigo maligna)\b|^(mel|mm|mis|ssm|lmm|alm)\b")
_NOT_MELANOMA = re.compile(r"^(no|not|non) ?(mel|melanomas?)\b")
_OTHER_DIAGNOSIS = re.compile(
    r"\b(benign|\w*na?ev(us|i)|moles?|\w*keratos[ie]s|\w*carcinomas?|\w*fibromas?|\w*angiomas?|\w*keratomas?|granuloma"
    r"|\w*acanthoma|lentigo|lentigines|macule|vascular|bowen\w*|warts?|verruca|scar|cyst|normal|healthy|control|others?)\b"
    r"|^(nv|nev|ml|bcc|scc|ak|akiec|ack|iec|bkl|sk|sek|df|vasc|pyo)$"
)
# Further terms of the ISIC Archive's taxonomy. As the name of a column, several would be a finding, not a diagnosis.
_RARE_DIAGNOSIS = re.compile(
    r"(aden|lymph|sarc|lip|my|neur|neuri|schwann|hamart|epitheli|follicul|lemm|syring|sebace|xanth|myx|chondr|oste"
    r"|matric|cyst|mastocyt|endotheli|\bpor|trichoblast|trichodisc)oma|(histio|masto|dermal melano)cytosis"
    r"|\b(cysts|polyp|tattoo|comedo|milium|ephelis|molluscum|cheilitis|ha?emorr?hag\w+|telangiectasia|venous|paget"
    r"|mycosis|sebaceous|inflammatory|adnexal|epidermal proliferations|soft tissue|lymphocytic|merkel|mast cell"
    r"|langerhans|exogenous|(glomus|granular cell|giant cell|mixed|nerve sheath) tumou?r)\b"
)
# After "melanoma", these phrases describe it, so their negations do not make the diagnosis uncertain.
_QUALIFIER = re.compile(
    r"\b(not (otherwise |further |elsewhere )?(specified|specifi?able|classified|classifiable|stated)"
    r"|(no|without) (other |further )?specification|no special type"
    r"|(no|non|not|without) (ulcerat|regress|metasta|invasi|pigment|acral)\w*)\b"
)
_NEGATED_ADJECTIVE = re.compile(r"\bnon (ulcerated|metastatic|invasive|pigmented|acral)\b")
# The ISIC Archive's subtypes, such as "Melanoma Invasive, Blue nevus-like".
_ISIC_SUBTYPE = re.compile(r"(^|:)melanoma (invasive|in situ), (?!or\b)", re.I)
_SUBTYPE_WORD = re.compile(r"\b(or|like|resembling)\b")
_DIAGNOSIS_ATTRIBUTE = re.compile(
    r"\b(history|hx|family|previous|prior|count|type|score|prob\w*|pred\w*|study|project|data(set)?|images?|photos?)\b"
)
# These mean melanoma or its absence only where no label names a diagnosis that they could also mean.
_POSITIVE_LABELS = ("malignant", "1", "1 0", "true", "yes", "positive")
_NEGATIVE_LABELS = ("0", "0 0", "false", "no", "negative", "non malignant")


def tokenize_name(name: str) -> list[str]:
    """Split `name` into lower-case words at punctuation, capitals and digits: ``TestData_2`` gives test, data, 2."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return re.findall(r"\d+|[^\W\d_]+", spaced.lower())


@lru_cache(4096)
def parse_split_name(name: str) -> str:
    """Return the split that a name such as ``val``, ``TestDataset`` or ``train2017`` denotes, or ""."""
    keywords = _extract_keywords(name)
    return _find_split(keywords) if len(keywords) == 1 else ""


def detect_splits(names: Iterable[str]) -> dict[str, str]:
    """Return the split of each of `names`, those of one source's directories or tables, that denotes one.

    A name such as ``ISIC_test`` or ``holdout`` counts only if another denotes training, so ``patch test`` alone is not
    a split.
    """
    names = set(names)
    exact = {name: split for name in names if (split := parse_split_name(name))}
    inexact = {name: split for name in names if (split := _find_split(tokenize_name(name)))}
    evaluation_split = "validation" if "test" in inexact.values() else "test"
    for name in names:
        if _HOLDOUT_NAME.fullmatch("".join(_extract_keywords(name))):
            inexact[name] = evaluation_split if name.lower().startswith("eval") else "test"
    splits = set(inexact.values())
    return exact | (inexact if "train" in splits and len(splits) > 1 else {})


def normalize_label(label: str) -> str:
    """Return `label` in lower case, without punctuation."""
    return " ".join(tokenize_name(label))


def is_unknown_label(label: str) -> bool:
    """Return whether `label` is blank, or a placeholder for a missing diagnosis."""
    return bool(_UNKNOWN.fullmatch(normalize_label(label))) or label.strip() in ("-1", "-1.0")


def is_explicit_melanoma(label: str) -> bool:
    """Return whether `label` names melanoma or one of its subtypes, without negation or uncertainty."""
    text = normalize_label(label)
    match = _MELANOMA.search(text)
    if not match or "?" in label or _NOT_MELANOMA.search(text):
        return False
    suffix = _QUALIFIER.sub("", text[match.end() :])
    if _ISIC_SUBTYPE.search(label):
        suffix = _SUBTYPE_WORD.sub("", suffix)
    return not _UNCERTAINTY.search(_NEGATED_ADJECTIVE.sub("", text[: match.end()]) + suffix)


def is_melanoma(label: str) -> bool:
    """Return whether `label` names melanoma, or is a positive binary label such as ``malignant`` or 1."""
    return is_explicit_melanoma(label) or (normalize_label(label) in _POSITIVE_LABELS and not is_unknown_label(label))


def is_not_melanoma(label: str) -> bool:
    """Return whether `label` names another diagnosis, or is a negative binary label."""
    text = normalize_label(label)
    if _NOT_MELANOMA.search(text) or text in _NEGATIVE_LABELS:
        return True
    is_other = _OTHER_DIAGNOSIS.search(text) or _RARE_DIAGNOSIS.search(text)
    return bool(is_other and not has_melanoma_term(label) and "?" not in label)


def has_melanoma_term(label: str) -> bool:
    """Return whether `label` contains a term for melanoma, even a negated or uncertain one."""
    return bool(_MELANOMA.search(normalize_label(label)))


def is_diagnosis_name(name: str) -> bool:
    """Return whether a column, class or directory `name` is a diagnosis, and not an attribute like ``mel_ulcer``."""
    text = normalize_label(name)
    if _DIAGNOSIS_ATTRIBUTE.search(text):
        return False
    is_malignancy = text in ("malignant", "non malignant", "mel", "unk") or "melanom" in text or "maligna" in text
    return is_malignancy or bool(_OTHER_DIAGNOSIS.search(text))


def _extract_keywords(name: str) -> list[str]:
    return [word for word in tokenize_name(name) if not _STOP_WORD.fullmatch(word)]


def _find_split(words: list[str]) -> str:
    """Return the split that `words` name, or "" if they name none or several."""
    splits = {SPLIT_ALIASES[match[1]] for word in words if (match := _SPLIT_WORD.fullmatch(word))}
    return splits.pop() if len(splits) == 1 else ""
