"""How much each row moves the fit, in closed form."""

from regrax.backend.arrays import Array, Constant, blank, divide, epsilon, root, split_length, where
from regrax.fit.rows import Rows
from regrax.fit.statistics import Estimate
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


def row_measures(
    _positions: Array, rows: Rows, fitted: Fitted, fit: Estimate, y_origin: Array, wanted: Constant
) -> dict[str, Array]:
    """The `wanted` measures of some rows, with each row's term of "press"."""
    scores = fitted.scores(rows)
    absent = (scores.counts == 0) | (fit.level != fit.level)
    residuals = scores.residuals / fitted.scaling.y_scale
    leverage = scores.leverage()
    slack = 1 - leverage
    alone = slack <= leverage_margin(scores.error)
    undefined = absent | alone | ~(fit.sigma > 0)
    slack = where(absent | alone, 1, slack)

    df = fit.df_resid.astype(slack.dtype)
    standardized = divide(root(scores.weights / slack) * residuals, fit.sigma)
    # The residual variance without the row, over that with it.
    left = df - standardized**2
    shrinkage = where(left > 8 * epsilon(left) * df, divide(left, df - 1), 0)
    studentized = divide(standardized, root(shrinkage))
    no_refit = undefined | (shrinkage == 0)
    directions, _ = split_length(fit.geometry.coefficient_coordinates())
    pull = studentized * root(scores.weights / slack)

    unseen = (fit.level != fit.level) | (False if rows.keep is None else ~rows.keep)
    y = rows.y.astype(slack.dtype) + (0 if y_origin is None else y_origin)
    press = scores.counts * scores.weights * (residuals / slack) ** 2
    measures = {
        "fitted": lambda: blank(unseen, y - residuals),
        "residuals": lambda: blank(unseen, residuals),
        "leverage": lambda: blank(absent, leverage),
        "standardized": lambda: blank(undefined, standardized),
        "studentized": lambda: blank(no_refit, studentized),
        "cooks_d": lambda: blank(
            undefined, divide(standardized**2 * leverage, slack * fit.rank.astype(df.dtype))
        ),
        "dffits": lambda: blank(no_refit, studentized * root(leverage / slack)),
        "dfbetas": lambda: blank(
            no_refit[:, None] | fit.geometry.aliased, (directions @ scores.basis.values * pull).T
        ),
        "press": lambda: blank(alone & ~absent, press),
    }
    return {name: measures[name]() for name in sorted(wanted.value)}
