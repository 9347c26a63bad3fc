"""How much each row moves the fit, in closed form."""

import jax.numpy as jnp

from regrax.core.arrays import (
    Array,
    Constant,
    blank,
    divide,
    epsilon,
    namespace,
    root,
    split_length,
)
from regrax.core.chunking import map_chunks
from regrax.core.rows import Rows, row_work
from regrax.core.statistics import Estimate
from regrax.inference.residual_tests import Findings
from regrax.inference.scores import Fitted, leverage_margin

ROW_MEASURES = (
    "fitted",
    "residuals",
    "leverage",
    "standardized",
    "studentized",
    "cooks_d",
    "dffits",
)
MEASURES = (*ROW_MEASURES, "dfbetas", "press")


def influence(
    rows: Rows, fitted: Fitted, fit: Estimate, y_origin: Array, wanted: Constant
) -> Findings:
    """The `wanted` measures. The compiler drops the work for the others."""
    found = map_chunks(_of_rows, row_work(rows), rows, fitted, fit, y_origin, wanted, refine=False)
    if "press" in found:
        found["press"] = namespace(found).sum(found["press"])
    return Findings(found, fit.status)


def _of_rows(
    _positions: Array,
    rows: Rows,
    fitted: Fitted,
    fit: Estimate,
    y_origin: Array,
    wanted: Constant,
    *,
    refine: bool,
) -> dict[str, Array]:
    scores = fitted.scores(rows)
    absent = (scores.counts == 0) | jnp.isnan(fit.level)
    residuals = scores.residuals / fitted.y_scale
    leverage = scores.leverage()
    slack = 1 - leverage
    alone = slack <= leverage_margin(slack, scores.error)
    undefined = absent | alone | ~(fit.sigma > 0)
    slack = jnp.where(absent | alone, 1, slack)

    df = fit.df_resid.astype(slack.dtype)
    standardized = divide(root(scores.weights / slack) * residuals, fit.sigma)
    # The residual variance without the row, over that with it.
    left = df - standardized**2
    shrinkage = jnp.where(left > 8 * epsilon(left) * df, divide(left, df - 1), 0)
    studentized = divide(standardized, root(shrinkage))
    no_refit = undefined | (shrinkage == 0)
    directions, _ = split_length(fit.geometry.coefficient_coordinates())
    pull = studentized * root(scores.weights / slack)
    dfbetas = (directions @ scores.basis.values * pull).T

    unseen = jnp.isnan(fit.level) | (False if rows.keep is None else ~rows.keep)
    y = rows.y.astype(slack.dtype) + (0 if y_origin is None else y_origin)
    press = scores.counts * scores.weights * (residuals / slack) ** 2
    measures = {
        "fitted": blank(unseen, y - residuals),
        "residuals": blank(unseen, residuals),
        "leverage": blank(absent, leverage),
        "standardized": blank(undefined, standardized),
        "studentized": blank(no_refit, studentized),
        "cooks_d": blank(undefined, divide(standardized**2 * leverage, slack * fit.rank)),
        "dffits": blank(no_refit, studentized * root(leverage / slack)),
        "dfbetas": blank(no_refit[:, None] | fit.geometry.aliased, dfbetas),
        "press": blank(alone & ~absent, press),
    }
    return {name: measures[name] for name in wanted.value}
