"""Data for any choice of options: as a call takes them, and as the reference does."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import reference
from samples import clusters, flagged, regression, weighting

import regrax as rx

N, N_FIRMS, N_YEARS, N_GROUPS = 60, 7, 5, 2
PREDICTORS, OUTCOMES = ["x1", "x2", "x3"], ["y1", "y2", "y3"]

SWITCHES = dict.fromkeys(
    [
        "weights",  # with a zero
        "frequencies",  # likewise
        "missing",  # NaN in X, y, the weights and a label, as far as the models may differ
        "aliased",  # x2 = 2 x1
        "no_intercept",
        "batch",  # two models
        "shared",  # the models of a batch differ in y alone
        "float32",  # for host data, on a device without float64
        "device",  # JAX arrays; under `jit` all are traced, rather than y alone
        "jit",
        "frame",  # a formula where the frame can hold y, and else a frame for X
        "scheduled",  # batch_size, mesh and progress
    ],
    (False, True),
)


def _on_grid(values):
    """Rounded to numbers that float32 holds exactly."""
    return np.round(values * 256) / 256


def is_clustered(choice):
    by_cov = choice.get("cov", "").startswith(("CR", "two-way"))
    return by_cov or choice.get("clusters") or "cluster" in choice.get("scheme", "")


def _columns(seed, choice, own_gaps):
    X, y = map(_on_grid, regression(seed, N))
    rng = np.random.default_rng([seed, 3])
    firms = clusters(seed, N, N_FIRMS)
    columns = {name: _on_grid(x) for name, x in weighting(seed, N).items()} | {
        "X": X,
        "y": y,
        "Y": _on_grid(y[:, None] + rng.normal(size=(N, len(OUTCOMES)))),
        "candidates": rng.integers(0, 3, (N, 3)).astype(float),
        "firms": firms.astype(float),
        "years": rng.permutation(N) % N_YEARS,
        "strata": firms % 2,
        "groups": np.random.default_rng(0).permutation(N) % N_GROUPS,
    }
    if choice["aliased"]:
        X[:, 1] = 2 * X[:, 0]
        columns["candidates"][:, 2] = X[:, 2] - X[:, 0]
    if choice["missing"]:
        rows = rng.permutation(N)
        X[rows[0], 2] = columns["weights"][rows[1]] = np.nan
        columns["firms"][rows[2]] = np.nan
        if not is_clustered(choice):
            X[rows[2], 0] = np.nan
        if own_gaps:
            y[rows[3]] = columns["Y"][rows[3], 0] = columns["candidates"][rows[4], 1] = np.nan
    return columns


def _covariance(name, column, counts=(None, None)):
    if name == "two-way":
        return rx.Cluster((column("firms"), column("years")), n_clusters=counts)
    if name.startswith("CR"):
        return rx.Cluster(column("firms"), name, counts[0])
    return rx.NeweyWest(2) if name == "NeweyWest" else name


@dataclasses.dataclass
class Model:
    """One model's columns, for the reference."""

    choice: dict
    columns: dict

    def __getitem__(self, name):
        return self.columns[name]

    def rows(self, index):
        return Model(self.choice, {name: values[index] for name, values in self.columns.items()})

    def fit(self, *, only=True, **changes):
        """The reference fit of the rows in `only`, with some of its arguments changed."""
        choice = self.choice
        arguments = {
            "X": self["X"],
            "y": self["y"],
            "intercept": not choice["no_intercept"],
            "cov": _covariance(choice.get("cov", "classical"), self.columns.get),
        }
        arguments |= {x: self[x] for x in ("weights", "frequencies") if choice[x]}
        arguments |= changes
        only = only & ~np.isnan(self["firms"])
        return reference.fit(**arguments | {"y": np.where(only, arguments["y"], np.nan)})


@dataclasses.dataclass
class Arguments:
    """The columns of all models, as the kinds of array that the choice asks for."""

    choice: dict
    columns: dict
    concrete: dict
    frame: pd.DataFrame
    schedule: dict

    @property
    def is_formula(self):
        return self.choice["frame"] and not any(self.choice[x] for x in ("batch", "device", "jit"))

    def __getitem__(self, name):
        if self.is_formula:
            return name
        return self.frame[name] if self.choice["frame"] else self.columns[name]

    def data(self, response="y"):
        if self.is_formula:
            left = " + ".join(OUTCOMES) if response == "Y" else response
            return f"{left} ~ {' + '.join(PREDICTORS)}", self.frame
        X = self.frame[PREDICTORS] if self.choice["frame"] else self.columns["X"]
        return X, self.columns[response]

    @property
    def n_clusters(self):
        """Given only where it has to be."""
        return N_FIRMS if isinstance(self["firms"], jax.core.Tracer) else None

    @property
    def options(self):
        choice = self.choice
        options = {name: self[name] for name in ("weights", "frequencies") if choice[name]}
        if "cov" in choice:
            counts = self.n_clusters, self.n_clusters and N_YEARS
            options["cov"] = _covariance(choice["cov"], self.__getitem__, counts)
        if choice["missing"] and not choice["frame"]:
            options["missing"] = "drop"
        return options | self.schedule | {"intercept": not choice["no_intercept"]}


class Case:
    def __init__(self, choice, seed):
        self.choice = choice
        shared = choice["shared"] or choice["frame"]
        own_gaps = not (choice["batch"] and choice["shared"])
        each = [_columns(2 * seed + i, choice, own_gaps) for i in range(1 + choice["batch"])]
        self.varying = ["y", "Y"] + (
            [] if shared else ["X", "weights", "frequencies", "firms", "strata"]
        )
        self.models = [Model(choice, each[0] | {x: own[x] for x in self.varying}) for own in each]
        self.schedule = {}
        if choice["scheduled"]:
            # A mesh of its own keeps the case from finding its work compiled already.
            mesh = jax.sharding.Mesh(np.array(jax.devices()), (f"case{id(self)}",))
            self.schedule = {"batch_size": 2, "mesh": mesh, "progress": True}

    def run(self, call):
        """`call(arguments)`, which returns a dict of arrays, with those on the host."""
        choice, columns = self.choice, dict(self.models[0].columns)
        frame = pd.DataFrame({name: x for name, x in columns.items() if x.ndim == 1})
        frame[PREDICTORS + OUTCOMES] = np.c_[columns["X"], columns["Y"]]
        if choice["batch"]:
            columns |= {x: np.stack([model[x] for model in self.models]) for x in self.varying}
        moved = (
            set(columns) - {"groups"} if choice["device"] else {"y", "Y"} if choice["jit"] else ()
        )

        def with_moved(arrays):
            return call(Arguments(choice, columns | arrays, columns, frame, self.schedule))

        with flagged(), jax.enable_x64(bool(moved) and not choice["float32"]):
            arrays = {name: jnp.asarray(columns[name]) for name in moved}
            found = (jax.jit(with_moved) if choice["jit"] else with_moved)(arrays)
        for name, values in found.items():
            assert isinstance(values, jax.Array) == bool(moved), name
            if values.dtype.kind == "f":
                assert values.dtype == (np.float32 if choice["float32"] else np.float64), name
        return jax.tree.map(np.asarray, found)

    def by_model(self, found):
        for i, model in enumerate(self.models):
            yield (
                model,
                {name: x[i] for name, x in found.items()} if self.choice["batch"] else found,
            )

    @functools.cached_property
    def tolerances(self):
        return (1e-3, 1e-4) if self.choice["float32"] else (1e-8, 1e-10)


def refit_drawn(model, scheme, drawn):
    """The reference fit of the resample that `Bootstrap.draws` describes."""
    whole = model.fit(cov="classical")
    cov = _covariance(model.choice["cov"], model.columns.get)
    present = np.bincount(whole.rows, minlength=N)
    if scheme in ("pairs", "stratified"):
        assert drawn.sum() == drawn[present > 0].sum() == whole.nobs
        return model.fit(frequencies=drawn)
    if scheme == "bayesian":
        return model.fit(shares=drawn / np.maximum(present, 1))

    def of_rows(rows, y=None, ids=None, kind=None):
        changes = {} if ids is None else {"cov": rx.Cluster(ids, kind or cov.kind)}
        y = model["y"][rows] if y is None else y
        return model.rows(rows).fit(y=y, frequencies=None, **changes)

    clustered = isinstance(cov, rx.Cluster)
    if scheme == "cluster pairs":
        rows = np.repeat(whole.rows, drawn[whole.rows])
        copies = np.concatenate([np.arange(times) for times in drawn[whole.rows]])
        return of_rows(rows, ids=model["firms"][rows] + N_FIRMS * copies if clustered else None)
    if scheme == "blocks":
        by_block = isinstance(cov, rx.NeweyWest)
        return of_rows(drawn, ids=np.arange(N) // 4 if by_block else None, kind="CR0")

    # The other schemes give each observation a new error.
    errors = whole.e / np.sqrt(1 - reference.leverage(whole))
    by_copy = model.choice["frequencies"] and scheme != "cluster wild"
    drawn = drawn[: whole.nobs] if by_copy else drawn[whole.rows]
    if scheme == "residual":
        errors = (errors - errors.mean())[np.searchsorted(whole.rows, drawn)]
    else:
        errors = drawn * (errors if scheme == "wild" else whole.e)
    y = whole.y + (errors - whole.e) / np.sqrt(whole.w)
    return of_rows(whole.rows, y, model["firms"][whole.rows] if clustered else None)
