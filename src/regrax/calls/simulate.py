"""`simulate`: Monte Carlo studies over a grid of parameters."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh

from regrax.backend.arrays import Array, Constant, Tree
from regrax.backend.placement import is_traced, require_memory
from regrax.inputs import checks
from regrax.inputs.keys import key_words
from regrax.inputs.problem import schedule_of
from regrax.results.simulation import Running, Simulation, Study
from regrax.runtime.progress import progress_bar
from regrax.runtime.work import Schedule
from regrax.simulation import replicates
from regrax.simulation.moments import Moments
from regrax.simulation.parameters import can_be_traced, detached, identity, is_array

MOST_CELLS = 100_000

# JAX's complaints about a traced value are of these kinds, as is one about assigning to it.
_NEEDS_CONCRETE = (TypeError, IndexError)


def simulate(
    experiment: Callable[..., Tree],
    *,
    key: Any,
    n_replicates: int,
    grid: Mapping[str, Iterable[Any]] | None = None,
    keep_values: bool = True,
    batch_size: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> Simulation:
    """Run `experiment(key, **parameters)` many times, for each combination of the parameters.

    The experiment is any JAX function that returns a pytree of arrays, and it runs in JAX's own
    precision. As with `jit`, it is compiled once, with the values that it then closes over.

    Args:
        key: An integer seed or a JAX key. Replicate i gets `jax.random.fold_in(key, i)`, in every
            cell of the grid, so that differences between cells are not blurred by noise. A
            seed gives the key that `jax.random.key` makes of it with x64 on.
        grid: Values for each parameter, which are crossed. An array reaches the experiment as an
            array, and a list as a list. Floats share compiled code, as do float arrays of one
            shape. Integers and anything else are compiled in, and so may set shapes.
        keep_values: If false, only running summaries are kept, in constant memory.
        batch_size: Replicates worked on at once. The default suits the device.
        mesh: A `jax.sharding.Mesh` whose devices share the work.
        progress: Whether to show a progress bar. By default long work does, on a terminal or in
            a notebook.

    >>> import jax, regrax as rx
    >>> def experiment(key, slope):
    ...     x, noise = jax.random.normal(key, (2, 30))
    ...     return rx.ols(x, slope * x + noise).p[1]
    >>> study = rx.simulate(experiment, key=0, n_replicates=4000, grid={"slope": [0.0, 1.0]})
    >>> study.rejection_rate().value.round(1) >= [0, 1]
    array([ True,  True])
    """
    if not callable(experiment):
        raise TypeError("experiment must be a function of a key, and of the grid's parameters.")
    count = checks.whole("n_replicates", n_replicates)
    study = Study(_checked_grid(grid), count)
    schedule, keep = (
        schedule_of(batch_size, mesh, progress),
        checks.boolean("keep_values", keep_values),
    )
    typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    words, kind = key_words(key), jax.random.key_impl(key) if typed else "threefry2x32"
    if typed and kind != "threefry2x32":
        words = jax.random.key_data(key)

    names = [name for name, _ in study.grid]
    combinations = itertools.product(*(values for _, values in study.grid))
    # With `mesh=` each replicate runs on one device, so it is traced outside the caller's mesh.
    around = jax.sharding.get_abstract_mesh() if mesh is None else AbstractMesh((), ())
    with jax.sharding.use_abstract_mesh(around):
        cells = [
            _cell(experiment, kind, words, dict(zip(names, c, strict=True))) for c in combinations
        ]
    shapes = _common_shapes([program for program, *_ in cells])
    if is_traced((words, [cell[1:] for cell in cells])):
        results = [
            replicates.run(*cell[:2], words, cell[2], range(count), schedule) for cell in cells
        ]
        leaves = [
            jnp.stack(x).reshape(study.shape + x[0].shape) for x in zip(*results, strict=True)
        ]
        return Simulation(jax.tree.unflatten(jax.tree.structure(shapes), leaves), None, study)
    with jax.core.eval_context():
        # As a JAX array, it keeps the experiment on JAX's own devices, which it may refer to.
        words = jnp.asarray(words) if schedule.mesh is None else np.asarray(words)
        return _run_on_host(cells, words, shapes, study, schedule, keep)


Cell = tuple[replicates.Program, list[Array], dict[str, Array]]


def _run_on_host(
    cells: list[Cell], words: Array, shapes: Tree, study: Study, schedule: Schedule, keep: bool
) -> Simulation:
    count, (leaves, structure) = study.n_replicates, jax.tree.flatten(shapes)
    if keep:
        size = len(cells) * count * cells[0][0].result_bytes
        require_memory(size, "Pass keep_values=False to keep only running summaries.")
    values = [np.empty((len(cells), count if keep else 0, *x.shape), x.dtype) for x in leaves]
    running: list[list[Moments]] = []
    with progress_bar(len(cells) * count, schedule.progress) as advance:
        for number, (program, captured, parameters) in enumerate(cells):
            for span in replicates.rounds(program, count, schedule):
                found = replicates.run(program, captured, words, parameters, span, schedule)
                found = [np.asarray(leaf)[: count - span.start] for leaf in found]
                if keep:
                    for target, leaf in zip(values, found, strict=True):
                        target[number, span.start : span.stop] = leaf
                else:
                    new = [Moments.of(leaf, 0) for leaf in found]
                    running.append(
                        list(map(Moments.merged, running.pop(), new)) if span.start else new
                    )
                advance(number * count + min(span.stop, count))
    if keep:
        shaped = [x.reshape(study.shape + x.shape[1:]) for x in values]
        return Simulation(jax.tree.unflatten(structure, shaped), None, study)
    joined = jax.tree.map(lambda *x: np.stack(x).reshape(study.shape + x[0].shape), *running)
    flags = [leaf.dtype == bool for leaf in leaves]
    summaries = [Running(*pair) for pair in zip(joined, map(Constant, flags), strict=True)]
    return Simulation(None, jax.tree.unflatten(structure, summaries), study)


def _checked_grid(grid: Any) -> tuple[tuple[str, tuple[Any, ...]], ...]:
    if grid is None:
        return ()
    if not isinstance(grid, Mapping) or not all(isinstance(name, str) for name in grid):
        raise TypeError('grid must map names to values, such as {"n": [20, 50]}.')
    checked = []
    for name, values in grid.items():
        if is_traced(values):
            raise TypeError(f"grid[{name!r}] is traced. Close over traced values instead.")
        if is_array(values) and values.ndim > 1:
            # Under a trace, the rows of a concrete JAX array would be traced.
            with jax.core.eval_context():
                values = list(values)
        values = values.tolist() if hasattr(values, "tolist") else values
        values = (
            list(values)
            if isinstance(values, Iterable) and not isinstance(values, str)
            else [values]
        )
        values = list(map(detached, values))
        if not values:
            raise ValueError(f"grid[{name!r}] has no values.")
        try:
            hash(identity(values))
        except TypeError as error:
            raise TypeError(
                f"grid[{name!r}] must hold arrays, hashable values, or lists, tuples and dicts of "
                f"them, but has an {error}."
            ) from None
        if all(type(x) in (int, float) for x in values) and float in map(type, values):
            values = [float(x) for x in values]
        checked.append((name, tuple(values)))
    if (cells := math.prod(len(values) for _, values in checked)) > MOST_CELLS:
        raise ValueError(f"The grid has {cells:,} cells, past the limit of {MOST_CELLS:,}.")
    return tuple(checked)


def _cell(
    experiment: Callable[..., Tree], kind: Any, words: Array, parameters: dict[str, Any]
) -> Cell:
    floats = {name: value for name, value in parameters.items() if can_be_traced(value)}
    try:
        return (*_program(experiment, kind, words, parameters, floats), floats)
    except _NEEDS_CONCRETE:
        if not floats:
            raise
        # The experiment branches on a float, or makes a shape of it.
        return (*_program(experiment, kind, words, parameters, {}), {})


def _program(
    experiment: Callable[..., Tree],
    kind: Any,
    words: Array,
    parameters: dict[str, Any],
    traced: dict[str, Array],
) -> tuple[replicates.Program, list[Array]]:
    fixed = {name: value for name, value in parameters.items() if name not in traced}
    types = tuple((name, np.shape(x), getattr(x, "dtype", None)) for name, x in traced.items())
    context = jax.typeof(words), jax.sharding.get_abstract_mesh(), jax.enable_x64.value
    slot = _slot(experiment, kind, identity(fixed), types, context)
    if slot:
        return slot[0]
    bound = functools.partial(experiment, **detached(fixed))
    found = replicates.traced(bound, kind, words, traced)
    # Tracers that the experiment closes over must not outlive their trace.
    if not is_traced(found[1]):
        slot.append(found)
    return found


@functools.lru_cache(maxsize=256)
def _slot(*_identity: Any) -> list[tuple[replicates.Program, list[Array]]]:
    return []


def _common_shapes(programs: list[replicates.Program]) -> Tree:
    def signature(program: replicates.Program) -> Any:
        leaves, structure = jax.tree.flatten(program.shapes)
        return structure, [(x.shape, x.dtype) for x in leaves]

    if not jax.tree.leaves(programs[0].shapes):
        raise ValueError("The experiment returned nothing.")
    for program in programs:
        if signature(program) != signature(programs[0]):
            raise ValueError(
                "The experiment must return the same shapes and types in every cell of the grid, "
                f"but gave both {signature(programs[0])[1]} and {signature(program)[1]}."
            )
    return programs[0].shapes
