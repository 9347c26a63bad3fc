"""Tests on the residuals. One pass gathers the Gram matrices of all auxiliary regressions."""

from typing import NamedTuple

import numpy as np

from regrax.backend.arrays import (
    Array,
    blank,
    by_precision,
    divide,
    namespace,
    root,
    split_length,
    static,
    where,
    with_constant,
)
from regrax.fit.design import Design
from regrax.fit.rows import Model, Rows
from regrax.fit.statistics import Estimate
from regrax.inference.hypotheses import Statistic
from regrax.inference.scores import Fitted
from regrax.linalg.elimination import eliminate
from regrax.linalg.products import gram_of

TESTS = ("durbin_watson", "breusch_godfrey", "breusch_pagan", "white", "jarque_bera", "reset")
SERIAL_TESTS = TESTS[:2]


@static
class Battery:
    tests: tuple[str, ...]
    lags: int
    power: int

    @property
    def reach(self) -> int:
        """How many earlier rows a row's terms depend on."""
        return self.lags if set(SERIAL_TESTS) & set(self.tests) else 0


class Centre(NamedTuple):
    """Where the unit constant lies, for a model without an intercept."""

    # Its coordinates in the basis, and the length of what the basis leaves of it.
    coordinates: Array
    distance: Array

    @classmethod
    def of(cls, design: Design, model: Model) -> "Centre":
        length = root(design.total_mass(model))
        distance = where(design.aliased[-1], 0, divide(1.0, design.transform[-1, -1] * length))
        return cls(divide(design.sums @ design.basis(model), length)[:-1], distance)

    def standardised(self, q: Array) -> Array:
        """Basis columns of mean square 1, made orthonormal about their means."""
        direction, deviations = split_length(self.coordinates)[0], q - self.coordinates[:, None]
        stretch = divide(1.0, self.distance) - 1
        return deviations + stretch * direction[:, None] * (direction @ deviations)


def residual_sums(
    fresh: Array, rows: Rows, fitted: Fitted, centre: Centre | None, fit: Estimate, battery: Battery
) -> dict[str, Array]:
    """Every column is scaled to a mean square near 1, so that one floor suits all pivots."""
    xp, scores = namespace(rows, fit), fitted.scores(rows)
    n = fit.nobs.astype(fit.coef.dtype)
    present = scores.counts > 0
    counts = scores.counts if fresh is None else where(fresh, scores.counts, 0)
    root_weights = root(where(present, scores.weights, 0))
    spread = fit.sigma * fitted.scaling.y_scale * root(divide(fit.df_resid.astype(n.dtype), n))
    e = divide(root_weights * scores.residuals, spread)
    q = scores.basis.values * root(n)
    first = int(fitted.model.intercept)
    # The weights put a scale on q, which is undone for the regressions that do not use them.
    unit = root(divide(fitted.mass, n))
    slopes = q[first:] * unit
    # Products of columns that are nearly constant would seem collinear.
    unweighted = with_constant(slopes if centre is None else centre.standardised(slopes), 1.0)

    def gram(*blocks: Array) -> Array:
        return gram_of(xp.concatenate(blocks), counts)

    def lagged(values: Array, lag: int) -> Array:
        return xp.pad(values, (lag, 0))[: len(values)]

    sums = {}
    if "durbin_watson" in battery.tests:
        pairs = counts * lagged(present, 1)
        sums["durbin_watson"] = xp.stack([pairs @ (e - lagged(e, 1)) ** 2, pairs.sum()])
    if "breusch_godfrey" in battery.tests:
        history = xp.stack([lagged(e, lag + 1) for lag in range(battery.lags)])
        sums["breusch_godfrey"] = gram(q * root_weights, history, e[None])
    if "breusch_pagan" in battery.tests:
        sums["breusch_pagan"] = gram(unweighted, (e * e)[None])
    if "white" in battery.tests:
        left, right = np.triu_indices(len(unweighted))
        sums["white"] = gram(unweighted[left] * unweighted[right], (e * e)[None])
    if "jarque_bera" in battery.tests:
        sums["jarque_bera"] = xp.stack([e, e**2, e**2 * e, (e**2) ** 2]) @ counts
    if "reset" in battery.tests:
        direction = split_length(fit.effects[first:])[0]
        trend = about_mean = direction @ slopes
        if centre is not None:
            # Beside X, these products span what the powers do, and are far from collinear.
            mean = direction @ centre.coordinates
            about_mean = divide(trend - mean, root(xp.maximum(1 - mean**2, centre.distance**2)))
        powers = xp.stack([trend * about_mean**power for power in range(1, battery.power)])
        sums["reset"] = gram(q * root_weights, divide(powers * root_weights, unit), e[None])
    return sums


def _added(gram: Array, skipped: int, n: Array) -> tuple[Array, Array, Array]:
    """What the columns after `skipped` explain of the last: their SS, their rank, and the rest."""
    xp = namespace(gram)
    floors = by_precision(gram, double=1e-10, single=1e-4) * xp.maximum(xp.diagonal(gram), n)
    swept = eliminate(gram, floors)
    effects = swept.triangle[skipped:-1, -1]
    return effects @ effects, xp.sum(swept.usable[skipped:-1]), swept.pivots[-1]


def residual_tests(sums: dict[str, Array], fit: Estimate, battery: Battery) -> dict[str, Array]:
    xp, n, p = namespace(fit), fit.nobs.astype(fit.coef.dtype), len(fit.coef)
    undefined = ~(fit.sigma > 0)
    results: dict[str, Array] = {}

    def record(name: str, value: Array, df: Array, denominator: Array = None) -> None:
        df = xp.asarray(df, fit.nobs.dtype)[()]
        results[name] = Statistic(blank(undefined | (df == 0), value), df, denominator, fit.status)

    if "durbin_watson" in sums:
        differences, pairs = sums["durbin_watson"]
        # Gaps leave fewer than n - 1 pairs, which must not look like autocorrelation.
        value = divide(differences * (n - 1), pairs * n)
        results["durbin_watson"] = blank(undefined | (pairs == 0), value)
    if "breusch_godfrey" in sums:
        explained, df, rest = _added(sums["breusch_godfrey"], p, n)
        record("breusch_godfrey", blank(df >= fit.df_resid, explained), df)
    for name in sorted({"breusch_pagan", "white"} & set(sums)):
        explained, df, rest = _added(sums[name], 1, n)
        no_test = (df >= fit.nobs - 1) | (explained + rest <= 1e-10 * n)
        record(name, blank(no_test, n * divide(explained, explained + rest)), df)
        if name == "breusch_pagan":
            record("breusch_pagan_original", explained / 2, df)
    if "jarque_bera" in sums:
        m1, m2, m3, m4 = divide(sums["jarque_bera"], n)
        variance = m2 - m1**2
        skewness = divide(m3 - 3 * m1 * m2 + 2 * m1**3, variance * root(variance))
        kurtosis = divide(m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4, variance**2)
        results |= {"skewness": blank(undefined, skewness), "kurtosis": blank(undefined, kurtosis)}
        record("jarque_bera", n / 6 * (skewness**2 + (kurtosis - 3) ** 2 / 4), 2)
    if "reset" in sums:
        explained, df, rest = _added(sums["reset"], p, n)
        left = fit.df_resid - df.astype(fit.nobs.dtype)
        f = divide(explained * left.astype(n.dtype), rest * df.astype(n.dtype))
        record("reset", blank((left <= 0) | (rest <= 0), f), df, left)
    return dict(sorted(results.items()))
