"""numba decorators. Compiled functions are cached on disk and release the GIL."""

from collections.abc import Callable
from contextlib import suppress
from typing import cast

import numba


def jit_compile[F: Callable[..., object]](function: F) -> F:
    """Compile with strict floating-point semantics, so that results do not depend on the CPU's vector width."""
    return _create_dispatcher(function, fastmath=False)


def jit_compile_reassociating[F: Callable[..., object]](function: F) -> F:
    """Compile with floating-point reassociation, so that reductions can be vectorized."""
    return _create_dispatcher(function, fastmath={"reassoc", "nsz"})


def _create_dispatcher[F: Callable[..., object]](function: F, fastmath: bool | set[str]) -> F:
    dispatcher = numba.njit(nogil=True, error_model="numpy", fastmath=fastmath)(function)
    # RuntimeError: no cache directory is writable, as in many containers. AttributeError: NUMBA_DISABLE_JIT is set.
    with suppress(RuntimeError, AttributeError):
        dispatcher.enable_caching()
    return cast(F, dispatcher)
