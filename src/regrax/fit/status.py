"""The bits that say what went wrong with one model."""

import enum

import numpy as np

from regrax.backend.arrays import Array, namespace


class Status(enum.IntFlag):
    """Bits of a result's `status`. 0 means that nothing is wrong.

    >>> import regrax as rx
    >>> fit = rx.ols([0, 1, 2, 3], [1, 3, 2, 5])
    >>> bool(fit.status & rx.Status.ALIASED)
    False
    """

    OK = 0
    NONFINITE = 1
    ALIASED = 2
    NO_RESIDUAL_DF = 4
    CONSTANT_Y = 8
    PERFECT_FIT = 16
    INACCURATE = 32
    BAD_WEIGHTS = 64
    UNDEFINED_SE = 128
    NEGATIVE_VARIANCE = 256
    UNDEFINED_F = 512
    FAILED_RESAMPLES = 1024
    INTERVAL_FALLBACK = 2048
    NOT_ESTIMABLE = 4096
    NOT_CONVERGED = 8192


EXPLANATIONS = {
    Status.NONFINITE: "the data hold NaN or infinity, so every statistic is NaN",
    Status.ALIASED: "a column is collinear with others, so its statistics are NaN",
    Status.NO_RESIDUAL_DF: "too few rows are left for standard errors and tests",
    Status.CONSTANT_Y: "y is constant, so R-squared and the tests are undefined",
    Status.PERFECT_FIT: "the fit is perfect to rounding, so the tests are undefined",
    Status.INACCURATE: (
        "the columns are too close to collinear, or the units too extreme, for this precision, "
        "so few digits are right; centre or rescale them, or use float64"
    ),
    Status.BAD_WEIGHTS: "a weight, frequency or label is invalid, so every statistic is NaN",
    Status.UNDEFINED_SE: (
        "a robust standard error is NaN, because one row or one cluster alone determines "
        "its coefficient"
    ),
    Status.NEGATIVE_VARIANCE: (
        "the multi-way covariance has a negative variance; it is not repaired, and what "
        "depends on it is NaN"
    ),
    Status.UNDEFINED_F: (
        "the F test is undefined, as with too few clusters or restrictions that cannot be tested"
    ),
    Status.NOT_ESTIMABLE: (
        "some values depend on aliased coefficients or unlinked effects, so they are NaN"
    ),
    Status.NOT_CONVERGED: (
        "the absorbed effects were not found to full accuracy, as when few rows link their levels"
    ),
    Status.FAILED_RESAMPLES: (
        "some resamples could not estimate everything; those values are NaN and are left out "
        "of se, bias and intervals"
    ),
    Status.INTERVAL_FALLBACK: (
        "the chosen interval is undefined for some values, which get the percentile interval"
    ),
}

FATAL = int(Status.NONFINITE | Status.BAD_WEIGHTS)


def flag(condition: Array, bit: int) -> Array:
    if type(condition) is np.bool_:
        return np.int32(int(bit) if condition else 0)
    return namespace(condition).where(condition, np.int32(bit), np.int32(0))


def has(status: Array, bits: int) -> Array:
    return (status & int(bits)) != 0
