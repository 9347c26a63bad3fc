"""The bootstrap of one model, or of each group's."""

import argparse
import functools
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import regrax
from regrax.backend.arrays import Array
from regrax.cli.model import Model
from regrax.cli.rows import renumbered
from regrax.inputs.codes import distinct_labels
from regrax.inputs.problem import prepare


class Resampled(NamedTuple):
    # That of the one model, or of a group that stands for all in matters of method.
    result: regrax.Bootstrap
    # Arrays with the fit's batch axis, by the names of the `Bootstrap` attributes.
    values: dict[str, Array]
    # A description, or one for each group: their clusters and blocks differ.
    scheme: Any
    notes: list[str]
    seed: int
    seconds: float


def resample(model: Model, fit: regrax.Fit, options: argparse.Namespace) -> Resampled:
    seed, start = options.seed or 0, time.perf_counter()
    chosen: dict[str, Any] = {"key": seed, "n_resamples": options.bootstrap}
    chosen |= {"scheme": options.scheme, "interval": options.interval}
    bootstrap: Callable[..., Any] = functools.partial(regrax.bootstrap, **chosen)
    if model.groups is None:
        result = bootstrap(*model.data, **model.options)
        values, scheme, notes = _values(result, options.level), result.labels.description, []
    else:
        result, values, scheme, notes = _by_group(bootstrap, model, fit, options.level)
    return Resampled(result, values, scheme, notes, seed, time.perf_counter() - start)


def _by_group(bootstrap: Callable[..., Any], model: Model, fit: regrax.Fit, level: float) -> Any:
    """A group that is refused gets NaN and a note, unless all are."""
    found, schemes, refusals = {}, {}, {}
    for j, (rows, data, options) in enumerate(_each_group(model, fit)):
        try:
            result = bootstrap(*data, **options)
            found[j], schemes[j] = _values(result, level), result.labels.description
        except ValueError as error:
            refusals[j] = renumbered(str(error), model.rows.numbers[rows])
    notes = [f"Group {fit.groups[j]} has no bootstrap: {why}" for j, why in refusals.items()]
    if not found:
        # The caller would count a row again.
        raise ValueError(re.sub(r" in row \d+", "", notes[0]))
    blank = {name: np.full_like(x, np.nan, float) for name, x in found[min(found)].items()}
    blank |= {"n_failed": np.array(result.n_resamples), "status": np.array(0)}
    values = {x: np.stack([found.get(j, blank)[x] for j in range(len(fit))]) for x in blank}
    return result, values, [*map(schemes.get, range(len(fit)))], notes


def _values(result: regrax.Bootstrap, level: float) -> dict[str, Array]:
    names = ("se", "bias", "n_failed", "status")
    return {name: getattr(result, name) for name in names} | {"conf_int": result.conf_int(level)}


def _each_group(model: Model, fit: regrax.Fit) -> Iterator[tuple[Array, tuple[Array, Array], Any]]:
    """Each group's rows, data and options. All have the columns that the whole table gives."""
    problem = prepare(*model.data, **model.options, extras={"groups": model.groups})
    rows, cov = problem.data.rows, model.options.get("cov")
    keep = np.ones(len(rows.y), bool) if rows.keep is None else rows.keep
    y = np.where(keep, rows.y, np.nan)
    codes = distinct_labels(problem.extras["groups"]).codes
    order = np.argsort(codes, kind="stable")[np.count_nonzero(codes < 0) :]
    for members in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
        own: dict[str, Any] = {"intercept": fit.labels.intercept, "missing": "drop", "cov": cov}
        for name in ("weights", "frequencies"):
            own[name] = None if (values := getattr(rows, name)) is None else values[members]
        if isinstance(cov, regrax.Cluster):
            own["cov"] = replace(cov, ids=tuple(x[members] for x in rows.labels[: len(cov.ids)]))
        yield members, (rows.X[members], y[members]), own
