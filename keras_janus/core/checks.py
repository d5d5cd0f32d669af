"""Checks of numeric arguments. NumPy's scalars count as numbers, and booleans do not."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def plain(value: Any) -> Any:
    """Returns `value` with NumPy's scalars as Python's, for code that takes only those."""
    if type(value) in (tuple, list):
        return type(value)(map(plain, value))
    if type(value) is dict:
        return {key: plain(item) for key, item in value.items()}
    return value.item() if isinstance(value, np.generic) else value


def frozen(value: Any) -> Any:
    """As `plain`, with tuples for lists and arrays: a field of a frozen record."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


def positive_number(name: str, value: Any) -> float:
    """Returns `value` as a float, or raises unless it is finite and above 0."""
    if not is_number(value) or not 0 < value < math.inf:
        raise ValueError(f"`{name}` must be a positive number. Received: {name}={value!r}")
    return float(value)


def non_negative_number(name: str, value: Any) -> float:
    """Returns `value` as a float, or raises unless it is finite and at least 0."""
    if not is_number(value) or not 0 <= value < math.inf:
        raise ValueError(f"`{name}` must be a number of at least 0. Received: {name}={value!r}")
    return float(value)


def positive_integer(name: str, value: Any, most: int | None = None) -> int:
    """Returns `value` as an int, or raises unless it is from 1 to `most`."""
    if not is_integer(value) or not 0 < value <= (most or math.inf):
        limit = f" of at most {most}" if most else ""
        raise ValueError(f"`{name}` must be a positive integer{limit}. Received: {name}={value!r}")
    return int(value)


def share(name: str, value: Any) -> float:
    """Returns `value` as a float, or raises unless it is from 0 to 1."""
    if not is_number(value) or not 0 <= value <= 1:
        raise ValueError(f"`{name}` must be a share from 0 to 1. Received: {name}={value!r}")
    return float(value)
