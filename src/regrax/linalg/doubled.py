"""Arithmetic in doubled precision: a number is an unevaluated sum `high + low`.

Only exact products are formed, so a compiler that fuses multiplies and adds changes nothing.
"""

from typing import NamedTuple

import numpy as np
from jax import lax

from regrax.backend.arrays import Array, namespace


class Doubled(NamedTuple):
    high: Array
    low: Array

    def rounded(self) -> Array:
        return self.high + self.low


def exact_sum(a: Array, b: Array) -> Doubled:
    """Knuth's two-sum."""
    total = a + b
    b_part = total - a
    return Doubled(total, (a - (total - b_part)) + (b - b_part))


def _halves(a: Array) -> tuple[Array, Array]:
    """`a` rounded to the upper half of its bits, and the rest."""
    spare = np.finfo(a.dtype).nmant // 2 + 1
    bits = a.view(f"i{a.dtype.itemsize}")
    high = ((bits + (1 << spare - 1)) & -(1 << spare)).view(a.dtype)
    return high, a - high


def exact_product(a: Array, b: Array) -> Doubled:
    """Dekker's product."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    high, low = exact_sum(a_high * b_high, a_high * b_low + a_low * b_high)
    return Doubled(high, low + a_low * b_low)


def add(a: Doubled, b: Doubled) -> Doubled:
    high, low = exact_sum(a.high, b.high)
    return Doubled(high, low + (a.low + b.low))


def scale(a: Doubled, factor: Array) -> Doubled:
    high, low = exact_product(a.high, factor)
    return Doubled(high, low + a.low * factor)


def multiply(a: Doubled, b: Doubled) -> Doubled:
    high, low = scale(a, b.high)
    return Doubled(high, low + a.high * b.low)


def total(a: Doubled, axis: int) -> Doubled:
    if namespace(a) is not np:
        zero = np.zeros((), a.high.dtype)
        return lax.reduce(a, Doubled(zero, zero), add, (axis,))
    # NumPy's running sum goes in order, so two-sum recovers what each of its steps rounded off.
    terms = a.high.swapaxes(axis, -1)
    running = np.cumsum(terms, axis=-1)
    lost = exact_sum(running[..., :-1], terms[..., 1:]).low
    return Doubled(running[..., -1][()], lost.sum(axis=-1) + a.low.sum(axis=axis))
