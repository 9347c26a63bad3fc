"""The one strategy behind the net, and the rounding that each drawn model is allowed.

A problem has a structure, which is all that decides what is compiled, and data. Compiling takes
most of the time, so a test has few structures and many data sets for each. `REGRAX_NET_SCALE=5`
gives five times the structures, and so five times the examples.
"""

import dataclasses
import functools
import os
import zlib
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from samples import flagged, seeds

import regrax as rx
from regrax import Status

SCALE = int(os.environ.get("REGRAX_NET_SCALE", "1"))
# Each pair has an eager call and a traced one, and both precisions.
WAYS = ("numpy", "jit32", "eager32", "jit64", "eager64", "jit32")
HC = ("HC0", "HC1", "HC2", "HC3")
ROBUST = (*HC, "CR0", "CR1", "CR2", "CR3", "two-way", "NeweyWest")
STRUCTURES = {
    # On both sides of the powers of two at which rows are tiled and padded.
    "n": (15, 17, 31, 33, 47, 64, 65, 129),
    "k": (1, 2, 2, 3, 3, 3, 4, 5),
    "m": (3, 7, 9, 18),
    "intercept": (True, True, False),
    "weights": (False, True),
    "frequencies": (False, False, True),
    "gaps": (False, True),
    "cov": ("classical", "robust"),
    "batch_size": (None, None, 1, 2, 5),
}
N_CLUSTERS = 7


class Structure(SimpleNamespace):
    __hash__ = object.__hash__

    @property
    def dtype(self):
        return np.float32 if self.way.endswith("32") else np.float64

    def labels(self, count, salt=0):
        """Unsorted and unbalanced, with every label present. They are closed over by `jit`."""
        rng = np.random.default_rng([self.number, salt])
        rest = rng.choice(count, self.n - count, p=rng.dirichlet(np.full(count, 2)))
        return rng.permutation(np.r_[np.arange(count), rest])

    def covariance(self, rows=slice(None)):
        if self.cov == "two-way":
            return rx.Cluster((self.labels(N_CLUSTERS)[rows], self.labels(5, 1)[rows]))
        if self.cov.startswith("CR"):
            return rx.Cluster(self.labels(N_CLUSTERS)[rows], self.cov)
        return rx.NeweyWest(2) if self.cov == "NeweyWest" else self.cov

    def options(self, *without):
        options = {"intercept": self.intercept, "missing": "drop" if self.gaps else None}
        options |= {"cov": self.covariance(), "batch_size": self.batch_size}
        return {name: x for name, x in options.items() if name not in without}


def _structure(name, number, choices):
    """Each choice is dealt from a shuffled deck, so a few structures see most of its values."""

    def dealt(field, deck):
        turn, place = divmod(number, len(deck))
        rng = np.random.default_rng([zlib.crc32(f"{name} {field}".encode()), turn])
        return deck[rng.permutation(len(deck))[place]]

    fields = {field: dealt(field, deck) for field, deck in (STRUCTURES | choices).items()}
    if fields["cov"] == "robust":
        fields["cov"] = dealt("robust", ROBUST)
    fields["frequencies"] &= fields["cov"] != "NeweyWest"
    first = 2 * zlib.crc32(name.encode())
    return Structure(number=number, way=WAYS[(first + number) % len(WAYS)], **fields)


@dataclasses.dataclass
class Problem:
    structure: Structure
    seed: int
    # What the second column has of its own, beside the first. 0.014 correlates them 0.9999.
    distinct: float
    rank: str
    noise: float
    offset: float
    units: int
    mask: str
    weighting: str

    def design(self, rng, plain=False):
        s = self.structure
        X = rng.normal(size=(s.n, s.k))
        if plain:
            return X
        if s.k > 1:
            X[:, 1] = X[:, 0] + self.distinct * X[:, 1]
        # On this grid, sums of columns are exact.
        grid = 2.0 ** (14 if s.dtype == np.float32 else 36)
        X = np.round((X + self.offset * rng.uniform(-1, 1, s.k)) * grid) / grid
        if self.rank == "sum" and s.k > 1:
            X[:, -1] = X[:, 0] + X[:, -2]
        elif self.rank == "constant":
            X[:, rng.integers(s.k)] = 3
        elif self.rank == "zero" and s.k > 1:
            X[:, rng.integers(s.k)] = 0
        elif self.rank == "dummy":
            # Aliased in some windows, groups and resamples only.
            X[:, -1] = np.arange(s.n) % 40 >= 10
        return X

    def holes(self, rng):
        n = self.structure.n
        row, run = np.arange(n), rng.integers(1, n // 4 + 1)
        return {
            "none": row < 0,
            "scattered": rng.permutation(n) < run,
            "first": row < run,
            "last": row >= n - run,
            "run": (row >= n // 2) & (row < n // 2 + run),
        }[self.mask]

    def data(self, m=None, *, shared=False):
        """X, y and their weighting, for one model or m. Every third of those is an easy one."""
        s, rng, models = self.structure, np.random.default_rng(self.seed), []
        common = self.design(rng)
        units = 2.0 ** rng.integers(-self.units, self.units + 1, s.k + 1)
        for i in range(m or 1):
            plain = i % 3 == 2
            X = common if shared else self.design(rng, plain)
            errors = rng.normal(size=s.n) * rng.uniform(0.5, 2, s.n) * (1 if plain else self.noise)
            y = X @ rng.normal(size=s.k) + s.intercept * (1 + self.offset) + errors
            X, y, holes = X * units[1:], y * units[0], self.holes(rng) & s.gaps
            in_X = holes & (rng.random(s.n) < 0.5) & (i == 0 or not shared)
            X[in_X, rng.integers(s.k)] = y[holes & ~in_X] = np.nan
            spread = 2 if self.weighting == "wide" else 0.5
            w, f = 10 ** rng.uniform(-spread, spread, s.n), rng.integers(1, 4, s.n)
            if self.weighting == "zeros":
                w[[0, rng.integers(s.n)]] = f[[-1, rng.integers(s.n)]] = 0
            models.append({"X": X, "y": y, "weights": w, "frequencies": f})
        names = ["X", "y", *(name for name in ("weights", "frequencies") if getattr(s, name))]
        data = {name: np.array([model[name] for model in models], s.dtype) for name in names}
        return {
            name: x[0] if m is None or (shared and name != "y") else x for name, x in data.items()
        }

    def run(self, call, data):
        """`call(structure, **data)` in the structure's way, with its results as NumPy arrays."""
        s = self.structure
        with flagged(), jax.enable_x64(s.way.endswith("64")):
            arrays = data if s.way == "numpy" else jax.tree.map(jnp.asarray, data)
            if s.way == "eager64":
                # Arrays that are tied to a device run compiled, as on an accelerator.
                arrays = jax.device_put(arrays, jax.devices()[0])
            found = _callable(call, s)(**arrays)
            assert all(isinstance(x, jax.Array) != (s.way == "numpy") for x in found.values())
            return {name: np.asarray(x) for name, x in found.items()}

    def model(self, X, y, inherited=0.0, **options):
        s = self.structure
        options = {"intercept": s.intercept, "cov": s.covariance()} | options
        return Model(reference.least_squares(X, y, **options), s.dtype, options["cov"], inherited)


@functools.cache
def _callable(call, structure):
    bound = functools.partial(call, structure)
    return jax.jit(bound) if structure.way.startswith("jit") else bound


@st.composite
def problems(draw, structures):
    """Hypothesis starts from the first of each list, so that one is already awkward."""

    def one_of(*values):
        return draw(st.sampled_from(values))

    structure = one_of(*structures)
    single = structure.dtype == np.float32
    distinct = one_of(0.014, 1, 0.1) if single else one_of(0.014, 1, 0.1, 1e-3, 1e-5)
    # Offsets multiply the condition number, and the product has to leave digits to compare.
    offsets = [x for x in (0, 3, 100, 1e4) if x / distinct <= (300 if single else 1e7)]
    return Problem(
        structure,
        seed=draw(seeds),
        distinct=distinct,
        rank=one_of("full", "full", "full", "sum", "constant", "zero", "dummy"),
        noise=one_of(1, 30, 0.1, 1e-2 if single else 1e-6, 1, 0),
        offset=one_of(*offsets),
        units=one_of(2, 0, 10 if single else 60),
        mask=one_of("scattered", "first", "last", "run", "none"),
        weighting=one_of("zeros", "mild", "wide"),
    )


def net(count=2, examples=25, **choices):
    """Makes `check(problem)` into `count` tests, with `choices` in the place of `STRUCTURES`'."""

    def decorate(check):
        name = check.__name__
        every = [_structure(name, number, choices) for number in range(count * SCALE)]

        @pytest.mark.parametrize("structure", every, ids=lambda s: f"{s.number}-{s.way}")
        def test(structure):
            # Shrinking would refit every model hundreds of times, to simplify a few fields.
            @settings(max_examples=examples, phases=[Phase.generate], report_multiple_bugs=False)
            @given(problems([structure]))
            def run(problem):
                check(problem)

            # Derandomised draws follow the source of `run`, which all tests share.
            seed(zlib.crc32(f"{name} {structure.number}".encode()))(run)()

        return test

    return decorate


class Model:
    """A reference fit, with first-order bounds on what rounding can do to it.

    Let A and b be the weighted data, e the residuals, κ the condition number of A with columns of
    unit length, and size = |b| + Σ |coef_j| |A_j|. A stable method is exact for columns that are
    off by a share u = (p + √n) ε / 2: a rounding for each column eliminated, and n that add up at
    random. Here ε is that of the call plus twice float64's, for the reference's QR and its solve.
    By Wedin's theorem the fitted values, and so e, then move by a length of

        u (size + κ |e|),

    and coefficient j by that times the root of (A'A)⁻¹_jj. Sums of products magnify u by a further
    κ in the coefficients, κ² in (A'A)⁻¹ and (size / |e|)² in |e|². The manual allows them up to
    M = 4096 (256 in float32), so each of these terms is added, but capped there.

    `inherited` is the length of any error that b has from an earlier fit.
    """

    def __init__(self, fit, dtype, cov, inherited):
        vars(self).update(vars(fit), dtype=dtype, cov=cov)
        eps = float(np.finfo(dtype).eps) + 2 * np.finfo(float).eps
        most = 256 if dtype == np.float32 else 4096
        lengths, kept = np.linalg.norm(self.A, axis=0), ~self.aliased
        self.u = u = (len(kept) + np.sqrt(self.nobs)) * eps / 2
        self.kappa = kappa = np.linalg.norm(self.reach[kept] * lengths)
        self.size = size = np.linalg.norm(self.b) + abs(self.coef[kept]) @ lengths
        self.length = e = np.sqrt(self.ss_residual)
        self.move = u * ((1 + min(kappa, most**0.5)) * size + kappa * e) + inherited
        self.length_error = self.move + u * min(size**2 / e if e else 0, most * e) / 2
        self.reach_error = u * (kappa + min(kappa**2, most) / 2)
        # Past this, first order is no guide, and a column may rightly be taken for aliased.
        self.determined = u * kappa < 0.01

    @functools.cached_property
    def variance_error(self):
        """Each se is a length of reach · e, after a linear map that stretches by `gain` at most."""
        kind, df = getattr(self.cov, "kind", self.cov), self.df_resid
        error = self.length_error + self.reach_error * self.length
        slack = max(self.slack, 1e-9)
        if kind in ("HC2", "HC3", "CR2", "CR3"):
            gain = 1 / (slack if kind[-1] == "3" else np.sqrt(slack))
            error += 2 * self.reach_error * self.length / slack
        elif isinstance(self.cov, rx.NeweyWest):
            gain = np.sqrt(self.cov.lags + 1)
        elif isinstance(self.cov, rx.Cluster):
            gain = np.sqrt(2 * self.nobs / df) * (3 if type(self.cov.ids) is tuple else 1)
        else:
            gain = np.sqrt({"classical": 1 / df, "HC0": 1, "HC1": self.nobs / df}[kind])
        # A robust variance can cancel, but its rounding stays that of the classical one's size.
        se = np.maximum(np.sqrt(abs(self.variance)), self.reach * self.length / np.sqrt(df))
        shift = gain * self.reach * error
        return shift * (2 * se + shift)

    def ratio_error(self, null=0):
        """The bound on t, which is infinite where the variance could be half or less."""
        known = self.variance > 2 * self.variance_error
        variance = np.where(known, self.variance, 1)
        error = (
            2 * self.reach * self.move + 2 * abs(self.coef - null) * self.variance_error / variance
        )
        se = np.sqrt(variance)
        return (self.coef - null) / se, np.where(known, error / se, np.inf)

    def check(self, found, terms=slice(None), where="", null=0):
        """Compares whichever statistics `found` has, of the given terms."""

        def near(name, expected, bound, value=None):
            if name in found:
                value = found[name] if value is None else value
                assert_within(value, expected, bound, f"{name} of model {where}")

        near("nobs", self.nobs, 0)
        if not self.determined:
            return
        near("rank", self.rank, 0)
        near("df_resid", self.df_resid, 0)
        near("coef", self.coef[terms], (self.reach * self.move)[terms])
        if "status" in found:
            status = Status(int(found["status"]))
            assert not status & (Status.NONFINITE | Status.BAD_WEIGHTS) or self.is_lone(), where
            assert (Status.NO_RESIDUAL_DF in status) == (self.df_resid == 0), where
            if terms == slice(None) and self.nobs:
                assert (Status.ALIASED in status) == self.aliased.any(), where
            assert Status.INACCURATE not in status or self.u * self.kappa**2 > 1e-3, where
        if self.df_resid == 0:
            near("se", np.nan, 0)
            return
        if "ss_residual" in found:
            near("ss_residual", self.length, self.length_error, np.sqrt(found["ss_residual"]))
        near("sigma", self.length / self.df_resid**0.5, self.length_error / self.df_resid**0.5)
        if "r2" in found:
            self.check_r2(found["r2"], where)
        if "se" in found:
            # A variance that could be 0, or does not exist, may be NaN.
            variance, error = self.variance[terms], self.variance_error[terms]
            excused = ~(variance > error) & (self.cov != "classical")
            excused &= np.isnan(found["se"]) | (np.isnan(variance) & ~self.aliased[terms])
            near("se", variance, np.where(excused, np.inf, error), found["se"].astype(float) ** 2)
        if "t" in found:
            t, error = self.ratio_error(null)
            near("t", t[terms], error[terms])

    def is_lone(self):
        ways = getattr(self.cov, "ids", ())
        return any(len(set(x[self.rows])) < 2 for x in (ways if type(ways) is tuple else [ways]))

    def check_r2(self, r2, where):
        root_w = np.sqrt(self.w)
        outside = np.linalg.norm(root_w - self.Q @ (self.Q.T @ root_w)) / np.linalg.norm(root_w)
        centred = outside < 1e-13 * self.kappa
        total = np.linalg.norm(self.b - centred * root_w * np.average(self.y, weights=self.w))
        # R² is centred if the columns span a constant, which may itself be a matter of rounding.
        if total > 4 * self.length_error and (centred or outside > 100 * self.u * self.kappa):
            bound = 4 * self.length_error / total
            assert_within(r2, 1 - self.ss_residual / total**2, bound, f"r2 of model {where}")


def assert_within(found, expected, bound, what):
    """NaN matches only NaN, unless the bound is infinite."""
    gap = abs(np.asarray(found, float) - expected)
    good = (gap <= bound) | (np.isnan(found) & np.isnan(expected)) | np.isinf(bound)
    assert np.all(good), f"{what}: {found} is not {expected}; off by {gap}, beyond {bound}"


def read(result, names):
    return {name: getattr(result, name) for name in names}


def at(arrays, index):
    return {name: x[index] for name, x in arrays.items()}
