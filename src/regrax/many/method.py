"""How one model is fitted, and the way from its solution to its statistics."""

from regrax.core.arrays import static
from regrax.core.chunking import Schedule
from regrax.core.contrasts import Robust
from regrax.core.design import Design
from regrax.core.moments import Model
from regrax.core.rows import Data, Rows
from regrax.core.solve import Solution, solve
from regrax.core.statistics import Estimate, Summary, statistics, summarise
from regrax.inference.scores import Covariance, Fitted, fitted_of


@static
class Method:
    """How to fit. A `covariance` of None is the classical one."""

    model: Model
    covariance: Covariance | None = None
    schedule: Schedule = Schedule()


def fit_one(
    data: Data, method: Method, design: Design | None = None, *, refine: bool | None
) -> Estimate:
    solution = solve(data.rows, method.model, design, refine=refine is not False)
    return conclude(data, solution, method)


def conclude(data: Data, solution: Solution, method: Method) -> Estimate:
    return statistics(*second_pass(data.rows, *first_pass(data, solution, method), method))


def first_pass(data: Data, solution: Solution, method: Method) -> tuple[Summary, Fitted | None]:
    summary = summarise(solution, method.model, data.x_origin, data.y_origin)
    return summary, None if method.covariance is None else fitted_of(solution, method.model)


def second_pass(
    rows: Rows, summary: Summary, fitted: Fitted | None, method: Method
) -> tuple[Summary, Robust | None]:
    if method.covariance is None or fitted is None:
        return summary, None
    robust, status = method.covariance.robust(rows, fitted, summary)
    robust = robust._replace(floor=robust.floor + fitted.error**2)
    return summary._replace(status=summary.status | status), robust
