"""P-values from resampled statistics."""

from regrax.backend.arrays import Array, blank, by_precision, namespace

ALTERNATIVES = ("two-sided", "greater", "less")


def extremity(resampled: Array, observed: Array, alternative: str) -> tuple[Array, Array]:
    """Scores that grow against the null, and the least score that ties with the observed one."""

    def score(values: Array) -> Array:
        if alternative == "two-sided":
            return abs(values)
        return -values if alternative == "less" else values

    tolerance = by_precision(observed, double=1e-9, single=1e-4)
    return score(resampled), score(observed) - tolerance * (abs(observed) + tolerance**0.5)


def p_value(as_extreme: Array, observed: Array, count: int, enumerated: bool = False) -> Array:
    """Random draws count the observed statistic as one more, so that p is never 0."""
    extra = 0 if enumerated else 1
    share = (namespace(as_extreme).asarray(as_extreme, observed.dtype) + extra) / (count + extra)
    return blank(observed != observed, share)[()]
