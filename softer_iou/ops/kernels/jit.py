"""Compiling a kernel once, and keeping it on disk."""

import logging
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache

_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))

# A function that becomes part of the kernels that call it. It cannot allocate, which spares it the atomic
# reference counting of its arrays.
inline = njit(
    error_model="numpy", forceinline=True, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True
)


class _MendingCache(FunctionCache):
    """Numba's cache on disk, in which a damaged entry is compiled again and overwritten."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling damaged bytes can raise anything
            self.flush()
            return None


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile `function` on first use and cache it: beside its file, or else in the user's cache folder."""
    # Numba watches only the function's own file, so a change to a callee elsewhere would go unnoticed.
    # The name is part of the cache key.
    function.__qualname__ += f"_{_SOURCES:08x}"
    compiled = njit(error_model="numpy", nogil=True, no_cfunc_wrapper=True, **options)(function)
    try:
        compiled._cache = _MendingCache(function)
    except RuntimeError:
        _warn_uncached()
    return compiled


def subkernel(function: Callable[..., Any]) -> Any:
    """A `kernel` that only other kernels call, which saves compiling its way in from Python."""
    return kernel(function, no_cpython_wrapper=True)


@cache
def _warn_uncached() -> None:
    logging.getLogger(__name__).warning(
        "Neither the package folder nor the home folder is writable, so every process compiles its kernels"
        " anew. Set NUMBA_CACHE_DIR to a writable folder to keep them."
    )
