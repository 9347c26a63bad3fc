"""`Simulation`, the result of a Monte Carlo study, and its summaries."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from regrax.backend.arrays import Array, Constant, Tree, blank, namespace, static
from regrax.inputs import checks
from regrax.inputs.extras import require
from regrax.report.tables import Report, table
from regrax.results.base import cell_names
from regrax.simulation.moments import Moments
from regrax.simulation.parameters import identity, shown
from regrax.storage import state
from regrax.storage.files import Stored

_MOST_ROWS_SHOWN = 60


@static
class Study:
    grid: tuple[tuple[str, tuple[Any, ...]], ...]
    n_replicates: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(values) for _, values in self.grid)

    @functools.cached_property
    def _identity(self) -> Any:
        return identity(self.grid), self.n_replicates

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Study) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash((self.shape, self.n_replicates))


class Running(NamedTuple):
    moments: Moments
    is_indicator: Constant

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle meets this directly inside an output of the user's own class.
        return state.reduced(self)


def output_names(output: str | tuple[str, ...], shape: tuple[int, ...]) -> list[str]:
    """A name for each value of one output, or of several that are stacked along the first axis."""
    if isinstance(output, str):
        return cell_names(output, shape)
    return [name for each in output for name in cell_names(each, shape[1:])]


class _Tabulated(Stored):
    """A result whose rows are the cells of a grid, crossed with the values of some outputs."""

    _study: Study

    @property
    def grid(self) -> dict[str, tuple[Any, ...]]:
        """The values of each parameter, in the order of the result's leading axes."""
        return dict(self._study.grid)

    @property
    def n_replicates(self) -> int:
        """Replicates in each cell of the grid."""
        return self._study.n_replicates

    def _table(self) -> tuple[str, list[str], list[list[Any]]]:
        raise NotImplementedError

    def _rows(self, output: str | tuple[str, ...], columns: Sequence[Array]) -> list[list[Any]]:
        shape = self._study.shape
        names = output_names(output, np.shape(columns[0])[len(shape) :])
        flat = [np.reshape(x, (*shape, -1)) for x in columns]
        grid = shown(list(self.grid.values()))
        return [
            [
                *(v[i] for v, i in zip(grid, cell, strict=True)),
                name,
                *(x[*cell, j].item() for x in flat),
            ]
            for j, name in enumerate(names)
            for cell in np.ndindex(shape)
        ]

    def to_frame(self) -> Any:
        """A pandas frame with one row for each cell of the grid and each value."""
        _, header, rows = self._table()
        return require("pandas", "frames").DataFrame(rows, columns=header)

    def summary(self) -> Report:
        """The same rows as a readable report."""
        title, header, rows = self._table()
        first = [
            [x if type(x) in (int, float) else str(x) for x in row]
            for row in rows[:_MOST_ROWS_SHOWN]
        ]
        notes = [f"The first {len(first)} of {len(rows):,} rows."] * (len(first) < len(rows))
        return Report(
            f"{title} over {self.n_replicates:,} replicates", [table(header, first)], notes
        )

    def _repr_html_(self) -> str:
        return self.summary().to_html()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Measure(_Tabulated):
    """One summary of a study. Shapes are the grid's, then the output's.

    Attributes:
        value: The summary, over the replicates that did not fail.
        mc_error: Its Monte Carlo standard error.
        n_failed: The replicates left out because the output was NaN or infinite.
    """

    value: Array
    mc_error: Array
    n_failed: Array
    _study: Study = dataclasses.field(repr=False)
    name: str = dataclasses.field(metadata={"static": True})
    output: str | tuple[str, ...] = dataclasses.field(metadata={"static": True})

    def _table(self) -> tuple[str, list[str], list[list[Any]]]:
        header = [*self.grid, "output", self.name, "mc_error", "n_failed"]
        rows = self._rows(self.output, [self.value, self.mc_error, self.n_failed])
        return self.name.replace("_", " ").capitalize(), header, rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Simulation(_Tabulated):
    """The result of `simulate`.

    In each summary, `output` picks from what the experiment returns: a key, a position or an
    attribute, or nothing if it returns one array. A list picks several of one shape, and adds an
    axis for them after the grid's. `truth` is a number, an array that broadcasts with the summary,
    or the name of a parameter of the grid.

    Attributes:
        values: What the experiment returns, with the axes (*grid, n_replicates) in front; None
            if only running summaries were kept.
    """

    values: Tree
    _running: Tree
    _study: Study

    def mean(self, output: Any = None) -> Measure:
        """The mean, with the error sd / √R. For a boolean output it is a rate."""
        return self._mean("mean", output, self._moments(output))

    def sd(self, output: Any = None) -> Measure:
        """The standard deviation across replicates."""
        moments = self._moments(output)
        return self._measure("sd", output, moments, *moments.root_mean_square(moments.mean, 1))

    def bias(self, output: Any = None, *, truth: Any) -> Measure:
        """The mean, less the truth."""
        moments = self._moments(output)
        errors = moments._replace(mean=moments.mean - self._truth(truth, moments.mean.shape))
        return self._mean("bias", output, errors)

    def rmse(self, output: Any = None, *, truth: Any) -> Measure:
        """√mean((output - truth)²)."""
        moments = self._moments(output)
        found = moments.root_mean_square(self._truth(truth, moments.mean.shape))
        return self._measure("rmse", output, moments, *found)

    def coverage(self, output: Any = None, *, truth: Any = None) -> Measure:
        """The share of intervals, with a last axis of 2, that hold the truth; or of booleans."""
        if self._is_indicator(output, "whether the interval covers"):
            return self._mean("coverage", output, self._moments(output))
        bounds, depth = self._pick(output), len(self._study.shape)
        if bounds.shape[depth + 1 :][-1:] != (2,) or truth is None:
            raise ValueError("coverage needs intervals, with a last axis of 2, and truth=.")
        truth = self._truth(truth, bounds.shape[:depth] + bounds.shape[depth + 1 : -1])
        truth = namespace(truth).expand_dims(truth, depth)
        covers = (bounds[..., 0] <= truth) & (truth <= bounds[..., 1])
        covers = blank((bounds != bounds).any(axis=-1), covers)
        return self._mean("coverage", output, Moments.of(covers, depth))

    def rejection_rate(self, output: Any = None, *, alpha: float = 0.05) -> Measure:
        """The share of p-values that are at most alpha; or of booleans."""
        if self._is_indicator(output, "whether the test rejects"):
            return self._mean("rejection_rate", output, self._moments(output))
        p = self._pick(output)
        rejects = blank(p != p, p <= checks.checked_alpha(alpha))
        return self._mean("rejection_rate", output, Moments.of(rejects, len(self._study.shape)))

    def _pick(self, output: Any) -> Any:
        if not (isinstance(output, list) and output):
            return self._pick_one(output)
        parts = [self._pick_one(each) for each in output]
        kinds = [jax.tree.map(lambda x: (x.shape, x.dtype == bool), part) for part in parts]
        if any(kind != kinds[0] for kind in kinds):
            raise ValueError(f"The outputs {output} differ in shape or type. Pick one at a time.")
        axis = len(self._study.shape) + (self.values is not None)
        return jax.tree.map(lambda *leaves: namespace(leaves).stack(leaves, axis), *parts)

    def _pick_one(self, output: Any) -> Any:
        whole = self._running if self.values is None else self.values
        if output is None and isinstance(whole, Mapping) and len(whole) == 1:
            (output,) = whole
        try:
            if output is None or isinstance(whole, Running):
                part = whole
            elif isinstance(output, str) and not isinstance(whole, Mapping):
                part = getattr(whole, output)
            else:
                part = None if hasattr(whole, "dtype") else whole[output]
        except (AttributeError, IndexError, KeyError, TypeError):
            part = None
        if not (isinstance(part, Running) or hasattr(part, "dtype")):
            names = [name for name, _ in self._outputs()]
            raise ValueError(
                f"output={output!r} does not pick an array; the experiment returns "
                f"{', '.join(names)}.{checks.suggestion(output, names)}"
            )
        return part

    def _outputs(self) -> list[tuple[str, Any]]:
        whole = self._running if self.values is None else self.values
        leaves = jax.tree.leaves_with_path(whole, is_leaf=lambda x: isinstance(x, Running))
        return [
            (jax.tree_util.keystr(path, simple=True, separator=".") or "value", x)
            for path, x in leaves
        ]

    def _moments(self, output: Any) -> Moments:
        return self._moments_of(self._pick(output))

    def _moments_of(self, part: Any) -> Moments:
        return part.moments if self.values is None else Moments.of(part, len(self._study.shape))

    def _is_indicator(self, output: Any, meaning: str) -> bool:
        part = self._pick(output)
        if self.values is not None:
            return bool(part.dtype == bool)
        if not part.is_indicator.value:
            raise ValueError(f"With keep_values=False, the experiment must return {meaning}.")
        return True

    def _truth(self, truth: Any, shape: tuple[int, ...]) -> Array:
        if isinstance(truth, str):
            if truth not in self.grid:
                raise ValueError(
                    f"truth={truth!r} is not in the grid.{checks.suggestion(truth, self.grid)}"
                )
            if len({np.shape(x) for x in self.grid[truth]}) > 1:
                raise ValueError(f"truth={truth!r} has values of different shapes in the grid.")
            values = np.asarray(self.grid[truth], float)
            lengths = [-1 if name == truth else 1 for name in self.grid]
            spare = len(shape) - len(lengths) - values.ndim + 1
            truth = values.reshape(*lengths, *[1] * spare, *values.shape[1:])
        truth = truth if isinstance(truth, jax.core.Tracer) else np.asarray(truth, float)
        try:
            return namespace(truth).broadcast_to(truth, shape)
        except ValueError:
            raise ValueError(
                f"truth has shape {truth.shape}, but the summary has {shape}."
            ) from None

    def _mean(self, name: str, output: Any, moments: Moments) -> Measure:
        return self._measure(name, output, moments, *moments.mean_and_error())

    def _measure(
        self, name: str, output: Any, moments: Moments, value: Array, error: Array
    ) -> Measure:
        failed = (self.n_replicates - moments.count).astype(np.int32)
        single = "value" if output is None else str(output)
        named = tuple(map(str, output)) if isinstance(output, list) else single
        return Measure(value[()], error[()], failed[()], self._study, name, named)

    def _table(self) -> tuple[str, list[str], list[list[Any]]]:
        rows = []
        for name, part in self._outputs():
            moments = self._moments_of(part)
            mean, sd = self._mean("", name, moments), moments.root_mean_square(moments.mean, 1)[0]
            rows += self._rows(name, [mean.value, mean.mc_error, sd, mean.n_failed])
        return "Simulation", [*self.grid, "output", "mean", "mc_error", "sd", "n_failed"], rows

    def __repr__(self) -> str:
        return f"Simulation(grid={self.grid}, n_replicates={self.n_replicates})"
