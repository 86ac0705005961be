"""Type-preserving Numba decorators, and approximations of exp and log that vectorize in compiled loops."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import intrinsic

_Function = TypeVar("_Function", bound=Callable[..., Any])
Number = TypeVar("Number", float, np.float32)
# Allows reordering sums, so that loops vectorize. NaN and infinity semantics are retained, so that they are detectable.
_FAST_MATH = {"reassoc", "contract", "arcp", "nsz"}


def jit_compile(function: _Function) -> _Function:
    """Compile `function` on first call, with a disk cache, the GIL released and NumPy's division by zero."""
    return cast(_Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def jit_vectorize(function: _Function) -> _Function:
    """Compile `function` like `jit_compile`, with fast-math flags that may change floating-point rounding."""
    return cast(_Function, numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=_FAST_MATH)(function))


@intrinsic  # type: ignore[untyped-decorator]
def _bitcast_to_int32(typing_context: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(numba.int32))

    return numba.int32(numba.float32), generate_code


@jit_vectorize
def fast_log2(value: np.float32) -> np.float32:
    """Approximate log2(`value`) plus a constant offset, with an error within 0.03 dB."""
    bits = _bitcast_to_int32(value)
    mantissa = np.float32(np.int32(bits & 0x7FFFFF)) * np.float32(2.0**-23)
    return np.float32(bits) * np.float32(2.0**-23) + np.float32(0.3466) * mantissa * (np.float32(1) - mantissa)


@jit_vectorize
def fast_exp(power: Number) -> Number:
    """Approximate exp(`power`) for powers from -50 to 1, within 1e-8 for float64 and 1e-5 for float32."""
    reduced_power = power * np.float32(1 / 64)
    value = np.float32(1 / 2) + reduced_power * (np.float32(1 / 6) + reduced_power * np.float32(1 / 24))
    value = np.float32(1) + reduced_power * (np.float32(1) + reduced_power * value)
    for _ in range(6):
        value *= value
    return value  # type: ignore[return-value]


@jit_vectorize
def fast_log(value: np.float32) -> np.float32:
    """Return ln(`value`) for a positive float32, by the artanh series of its mantissa scaled to [√½, √2]."""
    bits = np.float32(value).view(np.int32)
    exponent = np.int32(np.int32(bits - 0x3F3504F3) >> 23)
    mantissa = np.int32(bits - (exponent << 23)).view(np.float32)
    ratio = (mantissa - np.float32(1)) / (mantissa + np.float32(1))
    ratio_squared = ratio * ratio
    series = np.float32(2) + ratio_squared * (
        np.float32(2 / 3) + ratio_squared * (np.float32(2 / 5) + ratio_squared * np.float32(2 / 7))
    )
    return np.float32(exponent) * np.float32(np.log(2)) + ratio * series
