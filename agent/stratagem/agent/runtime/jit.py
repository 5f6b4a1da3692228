"""Decorators that compile a function to machine code with numba.

Compiled functions are independent of the mission, cached on disk, and release the GIL. Python may call a *kernel*;
only compiled code may call a *subroutine*, which saves compiling a wrapper. Division by zero follows NumPy's rules.
"""

from collections.abc import Callable
from typing import Any, cast

import numba

from stratagem.agent.runtime.kernel_cache import enable_disk_cache

_COMMON_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
# Without numba's runtime (NRT), a function cannot allocate, and does not count references to its array arguments.
# "contract" permits fused multiply-add instructions.
_NO_ALLOCATION_OPTIONS = {"_nrt": False, "fastmath": {"contract"}}
_SUBROUTINE_OPTIONS = _NO_ALLOCATION_OPTIONS | {"no_cpython_wrapper": True}


def allocating_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python may call and that may allocate arrays."""
    return _compile_function(function, {})


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python may call and that allocates nothing."""
    return _compile_function(function, _NO_ALLOCATION_OPTIONS)


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only compiled code calls and that allocates nothing."""
    return _compile_function(function, _SUBROUTINE_OPTIONS)


def reduction_subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a subroutine whose floating-point sums may be reordered, so that they are vectorized."""
    return _compile_function(function, _SUBROUTINE_OPTIONS | {"fastmath": {"contract", "reassoc"}})


def inline_subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a subroutine that is always inlined, because passing its arrays would cost more than its body."""
    return _compile_function(function, _SUBROUTINE_OPTIONS | {"forceinline": True})


def _compile_function[Function: Callable[..., Any]](function: Function, options: dict[str, Any]) -> Function:
    """Return a dispatcher that compiles `function` with the given numba options at its first call."""
    dispatcher = numba.njit(function, **_COMMON_OPTIONS, **options)
    if not options.get("no_cpython_wrapper"):  # A subroutine is stored as part of each kernel that calls it.
        enable_disk_cache(dispatcher)
    return cast(Function, dispatcher)
