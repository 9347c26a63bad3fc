"""From one model's rows to its statistics, and the same for each model of a batch."""

import functools
from collections.abc import Callable

from regrax.backend.arrays import Array, Attempt, Constant, Tree, namespace
from regrax.backend.control import with_derivative
from regrax.fit.design import Design
from regrax.fit.refine import refined
from regrax.fit.replay import replayed
from regrax.fit.rows import Data, Model, Rows
from regrax.fit.solve import Solution, first_pass
from regrax.fit.statistics import Estimate, statistics
from regrax.fit.summary import Summary, summarise
from regrax.inference.covariance import Context, Covariance, Method
from regrax.inference.scores import Fitted
from regrax.runtime.batching import Batched, map_models
from regrax.runtime.fallback import fallback
from regrax.runtime.programs import portable
from regrax.runtime.reducing import row_work, sum_chunks, sum_items, sum_rows
from regrax.runtime.work import Schedule


def _solver(function: Callable[[Rows, Model], Solution]) -> Callable[[Rows, Model], Solution]:
    smooth = with_derivative(function, functools.partial(replayed, reduce=sum_rows))
    return lambda rows, model: smooth(rows._replace(labels=None), model)


@_solver
def solve_once(rows: Rows, model: Model) -> Solution:
    """From one pass, which may not converge."""
    return first_pass(rows, model, sum_rows)


@_solver
def solve(rows: Rows, model: Model) -> Solution:
    """From as many passes as the data need."""
    first = first_pass(rows, model, sum_rows)
    return fallback(first.attempt(first), lambda: refined(rows, first, model, sum_rows))


def design_of_rows(rows: Rows, model: Model) -> Design:
    """The factorisation of X alone. A response of zeros needs no pass of its own."""
    return solve(rows._replace(y=namespace(rows).zeros(len(rows.X), model.real)), model).design


def conclude(data: Data, solution: Solution, method: Method) -> Estimate:
    """Every statistic. A robust covariance takes a second pass over the rows."""
    summary, covariance = summarise(solution, method.model, data.origins), method.covariance
    if covariance is None:
        return statistics(summary)
    fitted = Fitted.of(solution, method.model)
    sums = score_sums(data.rows, fitted, summary, covariance)
    return covariance.estimate(sums, Context(summary, fitted.error, sum_items))


def score_sums(rows: Rows, fitted: Fitted, summary: Summary, covariance: Covariance) -> Tree:
    # Each step starts sums for all the clusters, which its rows have to repay.
    work = row_work(rows, 2 * covariance.units())
    return sum_chunks(_sums, work, rows, fitted, summary, covariance, halo=covariance.reach())


def _sums(fresh: Array, rows: Rows, fitted: Fitted, summary: Summary, kind: Covariance) -> Tree:
    return kind.sums(fitted.scores(rows, fresh), summary)


def attempt_fit(data: Data, method: Method, finish: Constant, *shared: Tree) -> Attempt:
    solution = solve_once(data.rows, method.model)
    return solution.attempt(finish.value(data, solution, method, *shared))


def exact_fit(data: Data, method: Method, finish: Constant, *shared: Tree) -> Tree:
    return finish.value(data, solve(data.rows, method.model), method, *shared)


_exact_fit = portable(exact_fit)
ESTIMATE = Constant(conclude)


def map_fits(
    finish: Constant, data: Data, method: Method, schedule: Schedule, *shared: Tree, cost: int = 1
) -> Tree:
    """`finish(data, solution, method, *shared)` for each model of a batch, or for the only one.

    `cost` is its working memory as a multiple of the data.
    """
    arguments = method, finish, *shared
    if data.is_one_model():
        return _exact_fit(data, *arguments)
    batch = Batched(data, data.ranks())
    size = cost * batch.model_bytes()
    return map_models(
        _exact_fit, batch, *arguments, quick=attempt_fit, model_bytes=size, schedule=schedule
    )
