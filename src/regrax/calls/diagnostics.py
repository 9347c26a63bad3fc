"""`influence` and `diagnose`: what the rows say about a fit."""

from collections.abc import Sequence
from typing import Any

from regrax.backend.arrays import Constant
from regrax.inference.influence import MEASURES
from regrax.inference.residual_tests import SERIAL_TESTS, TESTS, Battery
from regrax.inputs import checks
from regrax.inputs.problem import prepare, schedule_of
from regrax.inputs.tables.order import disorder
from regrax.many.diagnostics import influence_of, tests_of
from regrax.results.diagnostics import Diagnostics, Influence

MOST_WHITE_PREDICTORS = 60


def influence(
    X: Any,
    y: Any,
    *,
    measures: str | Sequence[str] = MEASURES,
    intercept: bool = True,
    weights: Any = None,
    frequencies: Any = None,
    missing: str | None = None,
    batch_size: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> Influence:
    """Fit as `ols` does, and measure each row's influence without any refit.

    Args:
        measures: The attributes of `Influence` to compute; by default all. Fewer take less time
            and memory, above all without "dfbetas".

    >>> import regrax as rx
    >>> rx.influence([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).leverage.round(3)
    array([0.524, 0.295, 0.181, 0.181, 0.295, 0.524])
    """
    options = {"weights": weights, "frequencies": frequencies, "missing": missing}
    schedule = schedule_of(batch_size, mesh, progress)
    problem = prepare(X, y, intercept=intercept, schedule=schedule, **options)
    wanted = Constant(_chosen("measures", measures, MEASURES))
    return Influence(problem.each_model(influence_of, wanted, cost=3), problem.labels)


def diagnose(
    X: Any,
    y: Any,
    *,
    tests: str | Sequence[str] | None = None,
    lags: int = 1,
    power: int = 3,
    intercept: bool = True,
    weights: Any = None,
    frequencies: Any = None,
    missing: str | None = None,
    batch_size: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> Diagnostics:
    """Fit as `ols` does, and test the residuals in one more pass.

    Args:
        tests: Any of "durbin_watson", "breusch_godfrey", "breusch_pagan", "white",
            "jarque_bera" and "reset". The default is all that apply: the first two need rows in
            time order, so not `frequencies`, and "white" takes at most 60 predictors.
        lags: The order of the Breusch-Godfrey test.
        power: RESET adds the fitted values to the powers 2 to `power`.

    >>> import regrax as rx
    >>> print(rx.diagnose([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).durbin_watson.round(3))
    3.517
    """
    options = {"weights": weights, "frequencies": frequencies, "missing": missing}
    schedule = schedule_of(batch_size, mesh, progress)
    problem = prepare(X, y, intercept=intercept, schedule=schedule, **options)
    n, k = problem.data.rows.X.shape[-2:]
    barred = {} if frequencies is None else dict.fromkeys(SERIAL_TESTS, "rows in time order")
    if trouble := disorder(problem.index):
        barred |= dict.fromkeys(
            SERIAL_TESTS, f"an index of one series, not of rows that are {trouble}"
        )
    if k > MOST_WHITE_PREDICTORS:
        barred["white"] = f"at most {MOST_WHITE_PREDICTORS} predictors"
    if tests is None:
        tests = [name for name in TESTS if name not in barred]
    chosen = _chosen("tests", tests, TESTS)
    for name in set(chosen) & set(barred):
        raise ValueError(f"{name} needs {barred[name]}, which this model does not have.")
    battery = Battery(
        chosen,
        checks.whole("lags", lags, 1, min(max(n - 1, 1), 1000)),
        checks.whole("power", power, 2, 6),
    )
    cost = 2 + k // 2 if "white" in chosen else 2
    return Diagnostics(problem.each_model(tests_of, battery, cost=cost), None)


def _chosen(option: str, names: str | Sequence[str], allowed: tuple[str, ...]) -> tuple[str, ...]:
    if names is allowed:
        return allowed
    given = {
        checks.choice(option, x, allowed) for x in ([names] if isinstance(names, str) else names)
    }
    if not given:
        raise ValueError(f"{option} is empty; choose from {', '.join(allowed)}.")
    return tuple(sorted(given))
