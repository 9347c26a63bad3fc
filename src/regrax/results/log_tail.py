"""The logarithm of the two-sided tail of t on the host, also where scipy's tail underflows."""

import numpy as np

from regrax.backend.arrays import Array, special

# Beyond this |t|, term n of the series is under (2n - 1)!! / t^2n, so 10 reach 1e-20.
_FAR = 30
_TERMS = 10


def _log_ratio(t: Array, df: Array) -> Array:
    """log(1 + t²/df), without squaring a huge t."""
    ratio = abs(t) / np.sqrt(df)
    return np.where(ratio < 1e100, np.log1p(ratio**2), 2 * np.log(ratio))


def _log_beta(df: Array) -> Array:
    """log B(df/2, 1/2). `betaln` subtracts large numbers, so Stirling's series takes over."""
    a = df / 2
    series = np.log(np.pi / a) / 2 + 1 / (8 * a) - 1 / (192 * a**3) + 1 / (640 * a**5)
    return np.where(a > 100, series, special().betaln(a, 0.5))


def _far_tail(t: Array, df: Array) -> Array:
    """p = I_x(a, 1/2) for x = df/(df + t²) and a = df/2, which Pfaff's transformation turns into
    x^a (1 - x)^(-1/2) / (a B(a, 1/2)) · 2F1(1/2, 1; a + 1; -df/t²).
    """
    a, odds = df / 2, df / t / t
    series = np.ones_like(t)
    for n in reversed(range(_TERMS)):
        series = 1 - series * odds * (n + 0.5) / (a + 1 + n)
    return np.log(series / a) - a * _log_ratio(t, df) + np.log1p(odds) / 2 - _log_beta(df)


def log_two_sided(t: Array, df: Array) -> Array:
    t, df = np.broadcast_arrays(abs(np.asarray(t, float)), np.asarray(df, float))
    result = np.empty(t.shape)
    far, near = (t > _FAR) & (df > 0), t < 0.1
    between = ~(far | near)
    with np.errstate(all="ignore"):
        result[far] = _far_tail(t[far], df[far])
        result[between] = np.log(2 * special().stdtr(df[between], -t[between]))
        square, df = t[near] ** 2, df[near]
        result[near] = np.log1p(-special().betainc(0.5, df / 2, square / (df + square)))
    return result[()]
