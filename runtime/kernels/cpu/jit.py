"""`kernel` compiles a function with numba, and keeps the result on disk for the next start."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit

_RUNTIME = Path(__file__).parents[2]
_OTHERS = "kernels/noise", "limits", "models/transformer", "proposers/branching", "step"
# Compiled code holds functions and constants from these files.
_SOURCES = [
    *sorted(_RUNTIME.glob("kernels/cpu/*.py")),
    *(_RUNTIME / f"{name}.py" for name in _OTHERS),
]
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()
_NOT_LOOPS = "comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"


def kernel(threads: bool = False, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return the decorator. With `threads`, only the loops over `prange` start threads."""
    if threads:
        options["parallel"] = dict.fromkeys(_NOT_LOOPS, False)

    def decorate(function: Callable[..., Any]) -> Any:
        compiled: Any = njit(cache=True, nogil=True, error_model="numpy", **options)(function)
        # numba keeps cached code until the function's own file changes, although that code holds
        # what it calls in other files. It has no public way to name those.
        index = compiled._cache._cache_file
        index._source_stamp = index._source_stamp, _DIGEST
        return compiled

    return decorate
