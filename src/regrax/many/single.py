"""The quickest route for one model by itself, where fixed costs count most."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from regrax.core.arrays import Array, holds_jax
from regrax.core.batching import Batched, over_models
from regrax.core.chunking import bucket
from regrax.core.host import as_one_function, lies_on_host
from regrax.core.rows import Data, Rows
from regrax.core.solve import quick_pass, solve
from regrax.core.staging import BriefKernel, Kernel
from regrax.core.statistics import Estimate, statistics
from regrax.core.status import UNFINISHED
from regrax.many.method import Method, conclude, first_pass, fit_one, second_pass

_MOST_BRIEF_PREDICTORS = 32
_MOST_BRIEF_ENTRIES = 1 << 14
_MOST_PADDED_BYTES = 1 << 21


@BriefKernel
def _fit_briefly(data: Data, method: Method) -> Callable[[], Estimate]:
    solution = quick_pass(data.rows, method.model)
    if method.covariance is None:
        return lambda: conclude(data, solution(), method)
    first = as_one_function(lambda: first_pass(data, solution(), method))
    return functools.partial(statistics, *second_pass(data.rows, *first, method))


_compiled_fit = Kernel(fit_one)
_compiled_solve = Kernel(solve)
_compiled_conclusion = Kernel(conclude)


def _fit_small(data: Data, method: Method) -> Estimate:
    """One model of NumPy data, padded so that data of other lengths share its compiled code."""
    data = Data(padded(data.rows), data.x_origin, data.y_origin)
    packed = _fit_briefly(data, method) if _is_brief(data) else None
    fit = _compiled_fit(data, method, refine=False) if packed is None else packed.fetch()
    if fit.status < UNFINISHED:
        return fit
    if method.covariance is None:
        return _compiled_fit(data, method, refine=True)
    # Apart, so that all covariances share the refinement, which is slow to compile.
    solution = _compiled_solve(data.rows._replace(labels=None), method.model, refine=True)
    return _compiled_conclusion(data, solution, method)


def _is_brief(data: Data) -> bool:
    n, k = data.rows.X.shape
    return k <= _MOST_BRIEF_PREDICTORS and n * (k + 1) <= _MOST_BRIEF_ENTRIES


def fit_single(data: Data, method: Method) -> Estimate:
    if not holds_jax(data):
        if 8 * (data.rows.X.size + len(data.rows.X)) <= _MOST_PADDED_BYTES:
            return _fit_small(data, method)
        return fit_one(data, method, refine=None)
    if lies_on_host(data) and _is_brief(data):
        rows, *origins = jax.tree.map(np.asarray, data)
        if packed := _fit_briefly(Data(padded(rows, method.model.real), *origins), method):
            fit = packed.to_device()
            finished = np.asarray(fit.status) < UNFINISHED
            return fit if finished else _compiled_fit(data, method, refine=True)
    return over_models(fit_one, Batched(data, data.ranks()), method)


def padded(rows: Rows, real: Any = float) -> Rows:
    """Host rows padded to a length that other data sets share, so that they share code too."""
    n = len(rows.X)
    length = bucket(n)

    def pad(leaf: Array, dtype: Any = real) -> Array:
        if leaf is None:
            return None
        longer: Array = np.zeros((length, *leaf.shape[1:]), dtype)
        longer[:n] = leaf
        return longer

    return Rows(
        X=pad(rows.X),
        y=pad(rows.y),
        weights=pad(rows.weights),
        frequencies=pad(rows.frequencies),
        keep=_first(n, length) if rows.keep is None else pad(rows.keep, bool),
        labels=rows.labels and tuple(pad(codes, np.int32) for codes in rows.labels),
    )


@functools.lru_cache(16)
def _first(count: int, length: int) -> Array:
    return np.arange(length) < count
