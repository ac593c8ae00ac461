"""The preprocessing steps that `preprocess=` can name, and their records. This module imports no numerical library."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from dermprep.pipeline.errors import DermprepError, import_function
from dermprep.pipeline.outputs.custom import compute_source_digest
from dermprep.pipeline.outputs.registry import LazyFunction
from dermprep.pipeline.outputs.spec import StepRecord, format_parameter

type StepFunction = Callable[[Any], Any]
type StepsLike = str | StepFunction | Sequence[str | StepFunction]
type CustomSteps = Mapping[StepRecord, StepFunction]


class Step(NamedTuple):
    """A preprocessing step, with the record by which stores and runs refer to it."""

    record: StepRecord
    function: StepFunction


# Increment a version whenever its step gives other values. A resolution of 1 accepts any, which is at least
# twice the store's size.
BUILT_IN_STEPS = {
    record.name: Step(record, LazyFunction(reference))
    for record, reference in (
        (StepRecord("crop-border", "1", resolution=1), "transforms.border:crop_border"),
        (StepRecord("remove-hair", "1", resolution=384), "transforms.hair:remove_hair"),
        (StepRecord("color-constancy", "1", resolution=1), "transforms.color:apply_shades_of_gray"),
    )
}


def declare_steps(preprocess: StepsLike | None) -> list[Step]:
    """Validate a caller's `preprocess`, and import the custom steps that it names."""
    if preprocess is None:
        return []
    items = [preprocess] if isinstance(preprocess, str) or callable(preprocess) else preprocess
    parts = [part for item in items for part in (item.split(",") if isinstance(item, str) else [item])]
    return [_declare_step(part.strip() if isinstance(part, str) else part) for part in parts if part != "none"]


def select_custom_steps(steps: Iterable[Step]) -> dict[StepRecord, StepFunction]:
    """Return the function of each of `steps` that is not built in."""
    return {record: function for record, function in steps if record.name not in BUILT_IN_STEPS}


def update_built_in_versions(records: Iterable[StepRecord]) -> tuple[StepRecord, ...]:
    """Return `records` with this release's version of each built-in step."""
    return tuple(BUILT_IN_STEPS[record.name].record if record.name in BUILT_IN_STEPS else record for record in records)


def resolve_steps(records: Sequence[StepRecord], custom_steps: CustomSteps) -> list[Step]:
    """Return the step of each of `records`. A custom step is never imported here: it must be in `custom_steps`."""
    functions = dict(BUILT_IN_STEPS.values()) | dict(custom_steps)
    for record in records:
        if record in functions:
            continue
        if any(record.name == available.name for available in functions):
            raise DermprepError(
                f"The preprocessing step {record.name} is not the version that was recorded. "
                "Use its code as it was, or build and train again."
            )
        raise DermprepError(
            f"The preprocessing has the custom step {record.name}, and stores and runs never import code by "
            f"themselves. If you trust that code, pass `preprocess={format_parameter(tuple(records))!r}`."
        )
    return [Step(record, functions[record]) for record in records]


def _declare_step(value: str | StepFunction) -> Step:
    if isinstance(value, str) and ":" not in value:
        if value not in BUILT_IN_STEPS:
            raise DermprepError(
                f"There is no step {value!r}. Choose `preprocess=` from {', '.join(BUILT_IN_STEPS)} or module:function."
            )
        return BUILT_IN_STEPS[value]
    function = import_function(value, "`preprocess=`") if isinstance(value, str) else value
    if not callable(function):
        raise DermprepError(f"{value!r} in `preprocess=` is not a function.")
    definition = getattr(function, "func", function)
    name = f"{definition.__module__}:{getattr(definition, '__qualname__', type(definition).__qualname__)}"
    resolution = getattr(function, "resolution", None)
    if resolution is not None and not (isinstance(resolution, int) and resolution > 0):
        raise DermprepError(f"The resolution of the step {name} must be a positive integer, not {resolution!r}.")
    version = f"{getattr(function, 'version', 1)}+{compute_source_digest(function)}"
    return Step(StepRecord(name, version, resolution), function)
