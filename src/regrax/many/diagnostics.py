"""Second passes over a fitted model's rows, for influence and for tests on the residuals."""

from typing import NamedTuple

from regrax.backend.arrays import Array, Constant, Tree
from regrax.backend.profile import is_resident
from regrax.fit.rows import Data
from regrax.fit.solve import Solution
from regrax.inference.covariance import Method
from regrax.inference.influence import row_measures
from regrax.inference.residual_tests import Battery, Centre, residual_sums, residual_tests
from regrax.inference.scores import Fitted
from regrax.many.models import conclude
from regrax.runtime.mapping import map_chunks
from regrax.runtime.reducing import row_work, sum_chunks


class Diagnosed(NamedTuple):
    """The measures or tests that were asked for, by name."""

    results: dict[str, Tree]
    status: Array


def influence_of(data: Data, solution: Solution, method: Method, wanted: Constant) -> Diagnosed:
    fitted, fit = Fitted.of(solution, method.model), conclude(data, solution, method)
    shared = fitted, fit, data.origins.y, wanted
    found = map_chunks(row_measures, row_work(data.rows), data.rows, *shared)
    if "press" in found:
        found["press"] = found["press"].sum()
    return Diagnosed(found, fit.status)


def tests_of(data: Data, solution: Solution, method: Method, battery: Battery) -> Diagnosed:
    fitted, fit = Fitted.of(solution, method.model), conclude(data, solution, method)
    work = row_work(data.rows)
    if "white" in battery.tests and is_resident(data):
        # Its products of all pairs of columns would fill the device.
        work = work._replace(item_bytes=work.item_bytes * (1 + data.rows.X.shape[1] // 2))
    centre = None if method.model.intercept else Centre.of(solution.design, method.model)
    shared = fitted, centre, fit, battery
    sums = sum_chunks(residual_sums, work, data.rows, *shared, halo=battery.reach)
    return Diagnosed(residual_tests(sums, fit, battery), fit.status)
