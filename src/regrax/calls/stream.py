"""`ols_stream`."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from regrax.backend.placement import fetched, is_traced
from regrax.fit.factor import Factor
from regrax.fit.rows import Data, Origins, Rows
from regrax.inputs import checks
from regrax.inputs.precision import FLOAT64, Precision
from regrax.inputs.problem import Problem, prepare, schedule_of
from regrax.inputs.tables.encoding import Purpose
from regrax.inputs.tables.expressions import Setting
from regrax.inputs.tables.frames import is_frame
from regrax.inputs.tables.sources import check_indexes, later_source
from regrax.many.factors import Stream, factor_of
from regrax.results.fit import Fit, FitArrays
from regrax.runtime.progress import progress_bar

# Shorter host chunks are pooled up to this size, since each factor has a fixed cost.
_POOL_BYTES = 1 << 22
_HOST = Precision(FLOAT64, "host")
_PURPOSE = Purpose(Setting(is_chunk=True), is_partial=True)
_SHAPE = 'Each chunk must be (X, y), (formula, frame) or (X, y, {"weights": w, "frequencies": f})'


def ols_stream(
    chunks: Iterable[Any],
    *,
    intercept: bool = True,
    weights: str | None = None,
    frequencies: str | None = None,
    cov: Any = "classical",
    missing: str | None = None,
    progress: bool | None = None,
) -> Fit:
    """Fit y = Xb + e to rows that arrive in chunks, in one pass and flat memory.

    Each chunk is reduced to a triangular factor of [1 X y] and then let go, so the result is as
    accurate as a centred QR. A chunk may have any number of rows, and need not have full rank.

    Args:
        chunks: An iterable of `(X, y)` or `(formula, frame)`. A third item gives arrays for that
            chunk's rows, as in `(X, y, {"weights": w})`. The first chunk fixes a formula's levels,
            unless it lists them, and its expressions may use only their own row.
        intercept: Whether to add a constant, as the first coefficient.
        weights: The name of a column of precisions, for chunks that are frames.
        frequencies: The name of a column of counts, likewise.
        cov: Only "classical": the others need the residuals, and so a second pass.
        missing: As in `ols`.
        progress: Whether to show the chunks done. By default, on a terminal or in a notebook.

    >>> import regrax as rx
    >>> chunks = iter([([0], [1]), ([1, 2, 3], [3, 2, 5]), ([4, 5], [4, 7])])
    >>> rx.ols_stream(chunks).coef.round(4)
    array([1.0952, 1.0286])
    """
    if not (isinstance(cov, str) and cov.lower() == "classical"):
        raise ValueError(
            'ols_stream takes only cov="classical": a robust covariance needs a second pass over '
            "the rows. Use ols, which also reads a numpy.memmap chunk by chunk."
        )
    named = {"weights": weights, "frequencies": frequencies}
    named = {option: name for option, name in named.items() if name is not None}
    if any(not isinstance(name, str) for name in named.values()):
        raise TypeError(f"In a stream, weights and frequencies are column names. {_SHAPE}.")
    schedule = schedule_of(progress=progress)
    reader = _Reader(intercept, missing, named)
    with progress_bar(operator.length_hint(chunks) or math.inf, schedule.progress) as advance:  # type: ignore[arg-type]
        totals = _Totals()
        for number, problem in reader.problems(chunks, advance):
            totals.add(number, problem)
    return totals.finish()


def _name_chunk(error: Exception, number: int) -> None:
    hint = " List all the levels, as in C(g, levels=[...])." * ("never saw" in str(error))
    error.add_note(f"This is in chunk {number} of the stream, counting from 0.{hint}")


class _Reader:
    """Checks each chunk against the first."""

    def __init__(self, intercept: bool, missing: str | None, named: dict[str, Any]) -> None:
        self.intercept, self.missing, self.named = intercept, missing, named
        # The first chunk's problem, without its rows.
        self.first: Problem | None = None
        self.options: set[str] = set()

    def problems(
        self, chunks: Iterable[Any], advance: Callable[[int], None]
    ) -> Iterator[tuple[int, Problem]]:
        for number, chunk in enumerate(chunks):
            try:
                problem = self._read(chunk)
            except (TypeError, ValueError) as error:
                _name_chunk(error, number)
                raise
            if problem is not None:
                yield number, problem
            advance(number + 1)

    def _read(self, chunk: Any) -> Problem | None:
        """The chunk as a problem, unless it is empty."""
        if not isinstance(chunk, tuple | list) or len(chunk) not in (2, 3):
            raise TypeError(f"{_SHAPE}, not {type(chunk).__name__}.")
        X, y, own = chunk if len(chunk) == 3 else (*chunk, {})
        allowed = {"weights", "frequencies"} - set(self.named)
        if not isinstance(own, Mapping) or not set(own) <= allowed:
            raise TypeError(f"{_SHAPE}, with no option that the call has named already.")
        table: Any = y if isinstance(X, str) else X
        if _is_empty(table) and (isinstance(X, str) or isinstance(y, str) or _is_empty(y)):
            return None
        if self.first is None:
            problem = prepare(
                X,
                y,
                intercept=self.intercept,
                missing=self.missing,
                purpose=_PURPOSE,
                **self.named,
                **own,
            )
            self.first, self.options = problem._replace(data=None), set(own)  # type: ignore[arg-type]
        else:
            problem = self._later(self.first, X, y, table, own)
        problem.require_one_model("ols_stream")
        return problem

    def _later(self, first: Problem, X: Any, y: Any, table: Any, own: Any) -> Problem:
        if set(own) != self.options:
            raise ValueError("Either every chunk has weights, or none; likewise frequencies.")
        check_indexes({"X": table} | dict(own))
        if self.named and not (is_frame(table) or isinstance(table, Mapping)):
            raise TypeError("weights or frequencies names a column, but this chunk is no frame.")
        options = {option: table[name] for option, name in self.named.items()} | dict(own)
        problem = prepare(
            *later_source(X, y, first.labels, _PURPOSE.setting),
            intercept=first.labels.intercept,
            missing="drop" if first.drops else "raise",
            like=first.precision,
            **options,
        )
        if problem.labels.n_columns != first.labels.n_columns:
            raise ValueError(
                f"X has {problem.labels.n_columns} columns, but had {first.labels.n_columns} in "
                "the first chunk."
            )
        if problem.precision != first.precision:
            raise TypeError(
                "The chunks must all be NumPy data, or all JAX arrays of one precision."
            )
        return problem._replace(labels=first.labels)


class _Totals:
    """All that is kept of the chunks so far."""

    # The first chunk's problem, without its rows.
    first: Problem

    def __init__(self) -> None:
        self.stream: Stream | None = None
        self.dropped: Any = None
        self.nobs = 0
        # Copies of the latest chunks, by number: a reader may fill one buffer again and again.
        self.pool: dict[int, Rows] = {}
        self.pooled_bytes = 0

    def add(self, number: int, problem: Problem) -> None:
        rows, origins = problem.data
        if self.stream is None:
            self.first = problem._replace(data=None)  # type: ignore[arg-type]
            self.stream = Stream(problem.method.model, origins)
        if (dropped := problem.n_dropped(())) is not None:
            self.dropped = dropped[()] + (0 if self.dropped is None else self.dropped)
        size = 8 * (rows.X.size + len(rows.y))
        if problem.precision != _HOST or size >= _POOL_BYTES:
            self._empty_pool()
            self._add(self._checked_factor(number, problem.data), origins)
            return
        self.pool[number] = jax.tree.map(np.array, rows.keeping(np.ones(len(rows.y), bool)))
        self.pooled_bytes += size + 1024
        if self.pooled_bytes >= _POOL_BYTES:
            self._empty_pool()

    def _empty_pool(self) -> None:
        if not self.pool:
            return
        rows = jax.tree.map(lambda *parts: np.concatenate(parts), *self.pool.values())
        factor = _HOST.run(factor_of, rows, self.first.method.model)
        if factor.status:
            for number, part in self.pool.items():
                self._checked_factor(number, Data(part))
        self._add(factor, Origins())
        self.pool, self.pooled_bytes = {}, 0

    def _checked_factor(self, number: int, data: Data) -> Factor:
        problem = self.first._replace(data=data)
        factor = problem.run(factor_of, data.rows, problem.method.model)
        try:
            problem.report(factor.status)
        except ValueError as error:
            _name_chunk(error, number)
            raise
        return factor

    def _add(self, factor: Factor, origins: Origins) -> None:
        assert self.stream is not None
        self.first.precision.run(self.stream.add, factor, origins)
        if not is_traced(nobs := factor.tally.nobs):
            self.nobs += int(fetched(nobs))
            if self.nobs > np.iinfo(nobs.dtype).max:
                raise ValueError(f"The stream has more rows than {nobs.dtype} counts; use float64.")

    def finish(self) -> Fit:
        if self.stream is None:
            raise ValueError("The stream has no rows. Was its generator used up already?")
        self._empty_pool()
        estimate = self.first.precision.run(self.stream.finish)
        fit = Fit(FitArrays(estimate, self.dropped), self.first.labels)
        checks.warn_about(estimate.status, fit._notes)
        return fit


def _is_empty(values: Any) -> bool:
    return (
        len(values) == 0
        if isinstance(values, list | tuple)
        else getattr(values, "shape", (1,))[:1] == (0,)
    )
