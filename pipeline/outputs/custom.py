"""User-defined channels. This module imports no numerical library until a channel is computed."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dermprep.pipeline.errors import DermprepError, import_function
from dermprep.pipeline.hashing import compute_digest, compute_value_digest
from dermprep.pipeline.outputs.registry import BUILT_IN, RGB
from dermprep.pipeline.outputs.spec import Output, Retention

_VALID_NAME_PATTERN = re.compile(r"[a-z][a-z0-9_]*")
_RESERVED_NAME_PATTERN = re.compile(
    r"all|id|split|label|group|has_mask|native_\w+|(\w+_)?ready|row|y|x|\w+_plane|segmenter_\w+|(\w*lesion_)?embedding\w*"
)


@dataclass(frozen=True)
class Channel:
    """A custom channel, for ``channels=`` of `build`, `compute_channels` and `predict`.

    Stored values are recomputed when `version` changes, when the source of the function's module changes, or when a
    channel in `needs` is recomputed.

    Parameters
    ----------
    name : str
        The array's name in the store: lowercase letters, digits and underscores, starting with a letter.
    function : callable
        Takes a uint8 (H, W, 3) image, and returns finite values of shape (H, W), (C, H, W) or (H, W, C). They are
        stored as float32.
    version : int or str
        Change it when code that the function imports changes.
    needs : tuple of str
        Other channels, built-in or custom, which `function` receives as keyword arguments.

    Examples
    --------
    >>> import numpy as np
    >>> from dermprep.pipeline import compute_channels
    >>> channel = Channel("darker", lambda rgb, gray: 2 * gray, version=2, needs=("gray",))
    >>> compute_channels(np.zeros((4, 6, 3), np.uint8), channels=[channel])["darker"].shape
    (4, 6)
    """

    name: str
    function: Callable[..., Any]
    version: int | str = 1
    needs: tuple[str, ...] = ()


ChannelLike = Channel | Callable[..., Any] | str


@dataclass(frozen=True)
class CustomChannelFunction:
    """Adapts a `Channel` to `Output.compute`, and validates its result. It passes copies, which may be modified."""

    channel: Channel

    def __call__(self, image: Any) -> Any:
        import numpy as np

        name = self.channel.name
        keywords = {dependency: np.array(image.compute_output(dependency))[()] for dependency in self.channel.needs}
        try:
            values = np.asarray(self.channel.function(image.rgb.copy(), **keywords), np.float32)
        except Exception as error:
            raise DermprepError(f"channel {name} raised {type(error).__name__}: {error}") from error
        returned_shape = values.shape
        size = image.rgb.shape[:2]
        if values.ndim == 3 and values.shape[1:] != size:
            values = np.moveaxis(values, 2, 0)
        if values.ndim not in (2, 3) or values.shape[-2:] != size or not values.size:
            raise DermprepError(
                f"channel {name} must return an array of the image's size, {size}, not of shape {returned_shape}"
            )
        if not np.isfinite(values).all():
            raise DermprepError(f"channel {name} returned values that are not finite")
        return values


def declare_channels(channels: Iterable[ChannelLike], versioned: bool = True) -> dict[str, Output]:
    """Validate the custom `channels`, and return their declarations by name. Dependencies must come first.

    With ``versioned=False`` the versions are empty, so the functions need no readable source.
    """
    outputs: dict[str, Output] = {}
    built_in_dependencies = {name for name, output in BUILT_IN.items() if RGB in output.needs}
    for channel in map(_convert_to_channel, channels):
        name = channel.name
        if (
            name in BUILT_IN | outputs
            or _RESERVED_NAME_PATTERN.fullmatch(name)
            or not _VALID_NAME_PATTERN.fullmatch(name)
        ):
            raise DermprepError(f"A channel cannot be called {name!r}. Use a lowercase name that is not in use.")
        if missing := set(channel.needs) - built_in_dependencies - set(outputs):
            raise DermprepError(
                f"Channel {name} needs {', '.join(sorted(missing))}. Pass that channel first in `channels=`."
            )
        outputs[name] = Output(
            name=name,
            title=name,
            version=f"{channel.version}+{compute_source_digest(channel.function)}" if versioned else "",
            compute=CustomChannelFunction(channel),
            needs=(RGB, *channel.needs),
            dtype="float32",
            shape=None,
            retention=Retention.ON_REQUEST,
        )
    return outputs


def compute_source_digest(function: Callable[..., Any]) -> str:
    """Digest the source of the module of `function`, and the values bound in a partial, closure or callable object."""
    bound_values = [getattr(function, "args", None), getattr(function, "keywords", None)]
    function = inspect.unwrap(getattr(function, "func", function))
    bound_values += [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    definition = function if hasattr(function, "__qualname__") else type(function)
    if definition is not function:
        bound_values.append(vars(function))
    try:
        path = getattr(sys.modules.get(definition.__module__), "__file__", None)
        source = Path(path).read_bytes() if path else inspect.getsource(definition).encode()  # a notebook has no file
    except OSError as error:
        raise DermprepError(f"Cannot read the source of {definition.__qualname__}. Define it in a module.") from error
    return compute_value_digest(compute_digest(source), definition.__qualname__, _tokenize_values(bound_values))


def _tokenize_values(values: list[Any]) -> str:
    if all(value is None for value in values):
        return ""
    from dask.tokenize import tokenize

    return tokenize(values)


def _convert_to_channel(value: ChannelLike) -> Channel:
    if isinstance(value, str):
        value = import_function(value, "`channels=`")
    if isinstance(value, Channel):
        return value
    if not callable(value) or not hasattr(value, "__name__"):
        raise DermprepError(f"{value!r} in `channels=` is not a named function. Wrap it as Channel(name, function).")
    return Channel(value.__name__, value, getattr(value, "version", 1))
