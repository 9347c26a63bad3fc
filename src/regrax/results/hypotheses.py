"""Tests and derived quantities of a fit, and the results that hold them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from regrax.backend.arrays import Array, Constant, blank, divide, namespace
from regrax.backend.control import precisely
from regrax.backend.placement import fetched, is_traced
from regrax.fit.statistics import Estimate
from regrax.fit.status import Status
from regrax.inference import hypotheses
from regrax.inputs import checks
from regrax.inputs.labels import Labels
from regrax.inputs.precision import Precision, as_numbers, computed
from regrax.report.common import batch_title, columns_table, interval_columns, status_notes
from regrax.report.subjects import named
from regrax.report.tables import Report, table
from regrax.results import tails
from regrax.results.base import Result, around, cell_names, field, tidy_frame
from regrax.runtime.batching import Batched, map_models
from regrax.runtime.programs import compiled, portable
from regrax.runtime.sharding import on_shards


class Test(Result):
    """An F test or, where `df_denominator` is None, a chi-squared test. Shapes are the batch."""

    __test__ = False

    statistic = field("statistic", "(...) F or chi-squared.")
    df = field("df", "(...) Its degrees of freedom; for F, the numerator's.")
    df_denominator = field("df_denominator", "(...) For F, the denominator's; else None.")

    @property
    def p(self) -> Array:
        """(...) The upper tail probability, computed when read."""
        if self.df_denominator is None:
            return tails.chi2_tail(self.statistic, self.df)
        return tails.f_tail(self.statistic, self.df, self.df_denominator)

    def _columns(self) -> dict[str, Array]:
        second = {} if self.df_denominator is None else {"df_denominator": self.df_denominator}
        return {"statistic": self.statistic, "df": self.df, **second, "p": self.p}

    def summary(self) -> Report:
        """The test as a readable report."""
        columns = {name: x[..., None] for name, x in self._on_host()._columns().items()}
        tables = [
            columns_table("", ["chi-squared" if self.df_denominator is None else "F"], columns)
        ]
        return Report(batch_title(self.labels, self.shape), tables, status_notes(self.status))

    def to_frame(self) -> Any:
        """A pandas frame with one row for each model."""
        return tidy_frame(self.shape, {}, self._columns())

    def _describe(self) -> str:
        return ", ".join(f"{name}={value:.4g}" for name, value in self._columns().items())


class Anova(Result):
    """One F test for each of a fit's terms, apart from the intercept."""

    ss = field("ss", "(..., terms) The sum of squares that the term adds.")
    df = field("df", "(..., terms) The term's columns that are not aliased.")
    f = field("f", "(..., terms) ms / ms_residual; a Wald test under a robust covariance.")
    ss_residual = field("ss_residual", "(...) The fit's residual sum of squares.")
    df_resid = field("df_resid", "(...) The fit's residual degrees of freedom.")

    @property
    def terms(self) -> tuple[str, ...]:
        """The names of the terms."""
        return tuple(self.labels[1])

    @property
    def ms(self) -> Array:
        """(..., terms) ss / df."""
        return computed(_ratio, self.ss, self.df)

    @property
    def p(self) -> Array:
        """(..., terms) The p-value of `f`, computed when read."""
        return tails.f_tail(self.f, self.df, self._arrays.df_denominator)

    def _columns(self) -> dict[str, Array]:
        return {"df": self.df, "ss": self.ss, "ms": self.ms, "f": self.f, "p": self.p}

    def summary(self) -> Report:
        """The table as a readable report."""
        host = self._on_host()
        block = columns_table("", self.terms, host._columns())
        if not self.shape:
            mean_square = host.ss_residual / host.df_resid if host.df_resid > 0 else np.nan
            residual = ["Residual", host.df_resid, host.ss_residual, mean_square]
            block = table(block.header, [*block.rows, residual])
        return Report(batch_title(self.labels[0], self.shape), [block], status_notes(self.status))

    def to_frame(self) -> Any:
        """A pandas frame with one row for each model and term."""
        return tidy_frame(self.shape, {"term": self.terms}, self._columns())

    def _describe(self) -> str:
        return f"terms={self.terms}, f={self.f}"


class Derived(Result):
    """A function of the coefficients. Shapes are the batch, then that of the function's value."""

    estimate = field("estimate", "The function's value at the coefficients.")
    se = field("se", "Its standard error by the delta method.")
    df = field("df", "The degrees of freedom of its t test.")

    @property
    def t(self) -> Array:
        """estimate / se."""
        return computed(_ratio, self.estimate, self.se)

    @property
    def p(self) -> Array:
        """The two-sided p-value of `t`, computed when read."""
        return tails.t_two_sided(self.t, self.df)

    def conf_int(self, level: float = 0.95) -> Array:
        """estimate ± critical t · se, with a last axis of 2."""
        return around(self.estimate, self.se, self.df, level)

    def _columns(self, level: float | None, label: float | None) -> dict[str, Array]:
        columns = {"estimate": self.estimate, "se": self.se, "t": self.t, "p": self.p}
        columns |= interval_columns(self.conf_int(level or 0.95), label)
        return {name: np.reshape(x, (*self.shape, -1)) for name, x in columns.items()}

    @property
    def _names(self) -> list[str]:
        return cell_names("value", self.estimate.shape[len(self.shape) :])

    def summary(self, level: float = 0.95) -> Report:
        """The estimates as a readable report."""
        block = columns_table("", self._names, self._on_host()._columns(level, level))
        return Report(batch_title("Delta method", self.shape), [block], status_notes(self.status))

    def to_frame(self, level: float = 0.95) -> Any:
        """A pandas frame with one row for each model and value."""
        return tidy_frame(self.shape, {"term": self._names}, self._columns(level, None))

    def _describe(self) -> str:
        return f"estimate={self.estimate}, se={self.se}"


@portable
def _ratio(values: Array, sizes: Array) -> Array:
    return blank(~(sizes > 0), divide(values, sizes.astype(values.dtype)))[()]


def of_each(kernel: Callable[..., Any], batch: Batched, *shared: Any) -> Any:
    """`kernel(model, *shared)` over a batch, in its precision."""
    return Precision.of(batch.tree).run(on_shards, map_models, portable(kernel), batch, *shared)


def wald_test(fit: Estimate, labels: Labels, restrictions: Any, values: Any) -> Test:
    matrix = _restriction_matrix(restrictions, labels)
    values, q = as_numbers("values", values), matrix.shape[-2]
    if values.shape[-1:] not in ((), (1,), (q,)):
        raise ValueError(f"values has shape {values.shape}, but there are {q} restrictions.")
    values = namespace(values).broadcast_to(values, (*values.shape[:-1], q))
    for name, given in (("restrictions", matrix), ("values", values)):
        if not is_traced(given) and not np.isfinite(fetched(given)).all():
            raise ValueError(f"{name} must be finite.")
    checks.broadcasts(
        "restrictions and values", fit.status.shape, matrix.shape[:-2], values.shape[:-1]
    )
    batch = Batched((fit, matrix, values), [*Batched.of(fit, fit.status.ndim).ranks, 2, 1])
    result = of_each(hypotheses.wald, batch)

    def notes(status: Array) -> list[str]:
        return status_notes(status, {Status.UNDEFINED_F: named(labels.terms, fetched(matrix) != 0)})

    checks.warn_about(result.status, notes)
    return Test(result, "Wald test")


def _restriction_matrix(restrictions: Any, labels: Labels) -> Array:
    p = len(labels.terms)
    names = [restrictions] if isinstance(restrictions, str) else restrictions
    if isinstance(names, list | tuple) and names and all(isinstance(x, str) for x in names):
        return np.eye(p)[labels.positions(names)]
    matrix = as_numbers("restrictions", restrictions)
    if matrix.shape[-1:] != (p,) or matrix.size == 0:
        raise ValueError(
            f"restrictions has shape {matrix.shape}, but needs one column for each of the {p} "
            f"coefficients ({checks.listed(labels.terms)}), or their names."
        )
    return matrix[None] if matrix.ndim == 1 else matrix


def anova(fit: Estimate, labels: Labels, kind: str) -> Anova:
    sequential = checks.choice("kind", kind, ("sequential", "I", "II")) != "II"
    groups = labels.term_groups
    if not groups:
        raise ValueError("The model has no term but the intercept, so there is nothing to test.")
    members = _padded([group.positions for group in groups])
    containing = [[j for h in groups if g.factors < h.factors for j in h.positions] for g in groups]
    relatives = None if sequential else _padded(containing)
    batch = Batched.of(fit, fit.status.ndim)
    result = of_each(hypotheses.term_tests, batch, members, relatives)
    title = f"{'Sequential' if sequential else 'Type II'} analysis of variance"
    return Anova(result, (title, tuple(group.name for group in groups)))


def _padded(lists: list[Any]) -> Array:
    width = max(map(len, lists))
    padded = [[*entries, *[-1] * (width - len(entries))] for entries in lists]
    return np.array(padded, np.int32).reshape(len(lists), width)


def nested_test(restricted: Estimate, full: Estimate) -> Test:
    if restricted.robust is not None or full.robust is not None:
        raise ValueError("f_test assumes classical errors. With a robust cov use fit.wald_test.")
    checks.broadcasts("the restricted fits", full.status.shape, restricted.status.shape)
    result = computed(portable(hypotheses.nested), restricted, full)
    single = not is_traced(result) and result.status.ndim == 0
    if single and fetched(result.status) == Status.UNDEFINED_F:
        first, second, df, sigma = map(fetched, (restricted.nobs, full.nobs, result.df, full.sigma))
        if first != second:
            raise ValueError(
                f"The fits use {first} and {second} observations, but nested models must use the "
                "same rows."
            )
        if df <= 0:
            raise ValueError("The restricted fit comes first, and must have the lower rank.")
        if sigma > 0:
            raise ValueError("The fits are not nested: their y, weights or columns differ.")
    checks.warn_about(result.status)
    return Test(result, "F test of nested models")


def delta(fit: Estimate, function: Callable[[Array], Array]) -> Derived:
    # Only a jitted function is known to want the values that it closes over captured.
    own = function if isinstance(function, _JITTED) else functools.partial(function)
    result = Precision.of(fit).run(
        on_shards, _delta, Batched.of(fit, fit.status.ndim), Constant(own)
    )
    derived = Derived(result, None)

    def notes(status: Array) -> list[str]:
        values = named(derived._names, np.isnan(fetched(result.estimate)))
        return status_notes(status, {Status.NOT_ESTIMABLE: values})

    checks.warn_about(result.status, notes)
    return derived


_JITTED = type(jax.jit(abs))


def _delta(fits: Batched, function: Constant) -> hypotheses.Combination:
    wrap = compiled if isinstance(function.value, _JITTED) else precisely
    return wrap(hypotheses.delta)(fits.tree, function)
