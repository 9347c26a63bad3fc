"""One model's fit followed by a second pass for diagnostics."""

from regrax.core.arrays import Constant
from regrax.core.rows import Data
from regrax.core.solve import solve
from regrax.core.statistics import Estimate
from regrax.inference.influence import influence
from regrax.inference.residual_tests import Battery, Findings, residual_tests
from regrax.inference.scores import Fitted, fitted_of
from regrax.many.method import Method, conclude


def _fit(data: Data, method: Method, refine: bool | None) -> tuple[Fitted, Estimate]:
    solution = solve(data.rows, method.model, refine=refine is not False)
    return fitted_of(solution, method.model), conclude(data, solution, method)


def fit_influence(data: Data, method: Method, wanted: Constant, *, refine: bool | None) -> Findings:
    return influence(data.rows, *_fit(data, method, refine), data.y_origin, wanted)


def fit_residual_tests(
    data: Data, method: Method, battery: Battery, *, refine: bool | None
) -> Findings:
    return residual_tests(data.rows, *_fit(data, method, refine), battery)
