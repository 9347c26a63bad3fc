"""`ols_scan`."""

import dataclasses
from typing import Any

import jax
import numpy as np

from regrax.backend.arrays import Array, namespace
from regrax.backend.placement import is_traced
from regrax.fit.rows import Data, Origins
from regrax.fit.status import FATAL
from regrax.inputs import checks
from regrax.inputs.absorbing import Absorb
from regrax.inputs.labels import Labels
from regrax.inputs.narrowing import narrowed
from regrax.inputs.precision import resolution_of
from regrax.inputs.problem import Problem, may_hold_nan, prepare, schedule_of
from regrax.inputs.tables.sources import check_indexes, named_matrix
from regrax.many.scan import fit_scan, project
from regrax.report.common import status_notes
from regrax.results.names import BatchLabels, Names
from regrax.results.scan import Scan, ScanArrays
from regrax.runtime.feeding import Transposed
from regrax.runtime.programs import placed_like
from regrax.runtime.sharding import on_shards

# Candidates are demeaned in blocks of about this many cells.
_BLOCK_CELLS = 1 << 23


def ols_scan(
    candidates: Any,
    y: Any,
    covariates: Any = None,
    *,
    absorb: Any = None,
    n_levels: Any = None,
    intercept: bool = True,
    weights: Any = None,
    frequencies: Any = None,
    cov: Any = "classical",
    missing: str | None = None,
    batch_size: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> Scan:
    """Test b_j in y = covariates c + candidates[:, j] b_j + e, for each j in turn.

    The options that are not listed are those of `ols`. The covariates are projected out once.
    Under a robust `cov`, each candidate takes a whole fit.

    Args:
        candidates: (n, m), or a frame. Small integers, such as int8, are widened chunk by chunk.
        y: The response, (n,), or a formula of the response on the covariates.
        covariates: (n, k), the formula's frame, or None.
        missing: With "drop", each candidate also leaves out its own missing rows. With "raise",
            a candidate that holds NaN gets a `status`.

    >>> import numpy as np, regrax as rx
    >>> candidates = np.array([[0, 1, 2, 3, 4, 5], [1, 0, 0, 1, 1, 0]], np.int8).T
    >>> scan = rx.ols_scan(candidates, [1, 3, 2, 5, 4, 7], covariates=[0, 0, 0, 1, 1, 1])
    >>> scan.t.round(3), scan.df_resid
    (array([ 1.236, -3.464]), array([3, 3]))
    """
    check_indexes({"candidates": candidates, "y": y, "covariates": covariates})
    candidates, names = named_matrix("candidates", candidates)
    candidates = candidates[:, None] if candidates.ndim == 1 else candidates
    if candidates.ndim != 2 or 0 in candidates.shape:
        raise ValueError(
            f"candidates must have shape (n, m), with at least one of each: {candidates.shape}."
        )
    n, m = candidates.shape
    # Without any column there would be no model to project on; one of zeros changes nothing.
    bare = covariates is None and not isinstance(y, str)
    if bare:
        covariates = np.zeros((n, int(not checks.boolean("intercept", intercept))), np.int8)
    is_formula = isinstance(y, str) and "~" in y
    problem = prepare(
        *((y, covariates) if is_formula else (covariates, y)),
        intercept=intercept,
        weights=weights,
        frequencies=frequencies,
        cov=cov,
        missing="drop" if missing is None and names is not None else missing,
        schedule=schedule_of(batch_size, mesh, progress),
        beside=candidates,
        absorb=Absorb(absorb, n_levels, adds_columns=True),
    )
    problem.require_one_model("ols_scan")
    rows, method = problem.data.rows, problem.method
    if len(rows.X) != n:
        hint = " Pass them transposed, as (n, m)." if len(rows.X) == m else ""
        raise ValueError(f"candidates has {n} rows but y has {len(rows.X)}: they must match.{hint}")
    model, k = method.model, rows.X.shape[1]
    data = Data(rows, Origins(absorbed=problem.data.origins.absorbed))
    projection = problem.precision_for(data).run(on_shards, project, data, model)
    problem.report(projection.null.summary.status, only=FATAL)
    resolution = (*(model.resolution or (0.0,) * k), resolution_of(candidates, model.real))
    model = dataclasses.replace(model, resolution=resolution if any(resolution) else ())
    candidates, _ = narrowed(
        "candidates", candidates, 0, model.real, model.intercept or bool(problem.demeaned)
    )
    gaps = problem.drops and candidates.dtype.kind not in "biu" and may_hold_nan(candidates)
    method = dataclasses.replace(method, model=model)
    shared = data, projection, method, problem.schedule
    if problem.demeaned is None:
        tests = problem.run(fit_scan, Transposed(candidates), *shared, gaps=gaps)
    else:
        tests = _absorbed_scan(problem, candidates, gaps, shared)
    problem.report(
        tests.status, lambda status: status_notes(status, None, names and np.array(names))
    )
    labels: Labels = problem.labels
    if bare:
        labels = dataclasses.replace(labels, n_columns=0)
    member = placed_like(tests, np.arange(m, dtype=np.int32))
    named = Names("candidate", names) if names else None
    return Scan(ScanArrays(tests, member), BatchLabels.of(labels, names=named))


def _absorbed_scan(problem: Problem, candidates: Array, gaps: bool, shared: tuple[Any, ...]) -> Any:
    if gaps and not is_traced(candidates):
        raise ValueError(
            "A candidate with gaps would need absorbed effects of its own. Drop those rows "
            'for all, or pass missing="raise" to give such candidates a status.'
        )
    assert problem.demeaned is not None
    n, m = candidates.shape
    width = m if is_traced(candidates) else max(_BLOCK_CELLS // n, 8)
    blocks = (
        problem.demeaned(candidates[:, start : start + width]) for start in range(0, m, width)
    )
    parts = [problem.run(fit_scan, Transposed(block), *shared, gaps=False) for block in blocks]
    return jax.tree.map(lambda *arrays: namespace(arrays).concatenate(arrays), *parts)
