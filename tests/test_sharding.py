"""Sharded arguments: a batch stays where it is, and of rows only sums travel."""

import math
import re

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from jax_calls import KERNELS
from numpy.testing import assert_allclose
from samples import regression

import regrax as rx

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
N = 20_000


@pytest.fixture(params=[AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def cut(request):
    """Places an array on a mesh of two axes."""
    mesh = jax.make_mesh((2, 2), ("a", "b"), (request.param,) * 2, devices=jax.devices()[:4])

    def place(array, *spec):
        return jax.device_put(array, jax.NamedSharding(mesh, P(*spec or [("a", "b")])))

    place.mesh = mesh
    with jax.enable_x64(True):
        yield place


def messages(program):
    """The size of each array that passes between devices."""
    pattern = r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\S*\("
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(re.findall(pattern, program.as_text())))
    return [math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes]


def assert_same(found, expected):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(ours, theirs, 1e-7, 1e-10)


def hard(n, batch=()):
    """The last model needs refining."""
    X, y = regression(0, n, 2, batch=batch)
    last = X[(-1,) * len(batch)]
    last[:, 1] = last[:, 0] + last[:, 1] / 100
    return X, y


def with_methods(X, y):
    fit = rx.ols(X, y, cov="HC3", missing="drop")
    tests = fit.wald_test("x1").p, fit.anova().p, fit.delta(lambda b: b[1] / b[2]).se
    return fit.se, fit.n_dropped, fit.conf_int(), fit.vif, fit.prediction(X).pred_int(), tests


DRAWN, IDS = {"key": 0, "n_resamples": 19}, np.arange(24) % 4
BATCHES = {
    "methods": with_methods,
    "shared X": lambda _, y: rx.ols(hard(24)[0], y).t,
    "groups": lambda X, y: rx.ols_groups(X, y, IDS).coef,
    "rolling": lambda X, y: rx.ols_rolling(X, y, 8).t,
    "influence": lambda X, y: rx.influence(X, y).cooks_d,
    "bootstrap": lambda X, y: rx.bootstrap(X, y, scheme="wild", **DRAWN).conf_int(),
    "wild test": lambda X, y: rx.wild_test(X, y, 1, clusters=IDS, **DRAWN).conf_int(),
}


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_stays_sharded_with_no_communication(cut, name):
    data, call = hard(24, (8,)), BATCHES[name]
    expected, sharded = call(*data), [*map(cut, data)]
    program = jax.jit(call).lower(*sharded).compile()
    assert messages(program) == []
    for found in (program(*sharded), call(*sharded)):
        assert_same(found, expected)
        assert {x.addressable_shards[0].data.shape[0] for x in jax.tree.leaves(found)} == {2}


def test_columns_of_outcomes_and_candidates_stay_sharded(cut):
    (X, y), wide = hard(24), np.random.default_rng(0).normal(size=(24, 40))
    columns = cut(wide, None, ("a", "b"))
    for call in (lambda Y: rx.ols_outcomes(X, Y).t, lambda C: rx.ols_scan(C, y, X).t):
        program = jax.jit(call).lower(columns).compile()
        assert messages(program) == []
        assert_same([program(columns), call(columns)], [call(wide)] * 2)


def test_few_outcomes_are_not_gathered_either(cut):
    X, wide = hard(300)[0], np.random.default_rng(0).normal(size=(300, 40))
    columns = cut(wide, None, ("a", "b"))
    program = jax.jit(lambda Y: rx.ols_outcomes(X, Y).t).lower(columns).compile()
    assert set(messages(program)) <= {1}
    assert_same(program(columns), rx.ols_outcomes(X, wide).t)


def test_under_vmap_only_flags_are_shared(cut):
    data = hard(24, (8,))
    with jax.set_mesh(cut.mesh):
        program = jax.jit(jax.vmap(lambda X, y: rx.ols(X, y, cov="HC3").p))
        program = program.lower(*map(cut, data)).compile()
        assert set(messages(program)) <= {1}
        assert_same(program(*map(cut, data)), rx.ols(*data, cov="HC3").p)


def clustered(kind):
    return lambda X, y, ids: rx.ols(X, y, cov=rx.Cluster(ids, kind, 7), weights=1 + y * y).se


TALL = {
    "classical": lambda X, y, _: rx.ols(X, y).p,
    "integers": lambda _, y, ids: rx.ols(ids, y.astype(np.float32)).nobs,
    "HC3": lambda X, y, ids: rx.ols(X, y, cov="HC3", frequencies=ids, missing="drop").se,
    "CR2": clustered("CR2"),
    "two ways": lambda X, y, ids: (
        rx.ols(X, y, cov=rx.Cluster((ids, y // 0.01 % 25), "CR1", (7, 25))).se
    ),
    "outcomes": lambda X, y, _: rx.ols_outcomes(y, X, weights=y * y).t,
    "outcomes with gaps": lambda X, y, _: rx.ols_outcomes(y, X, missing="drop").t,
}


@pytest.mark.parametrize("name", TALL)
def test_rows_are_reduced_and_not_gathered(cut, name):
    # Each device lacks some of the clusters.
    data, call = (*hard(N), np.arange(N) * 7 // N * 3), TALL[name]
    expected, sharded = call(*data), [*map(cut, data)]
    program = jax.jit(call).lower(*sharded).compile()
    assert max(messages(program), default=0) < 1000
    assert_same([program(*sharded), call(*sharded)], [expected] * 2)


def test_too_many_clusters_show_whichever_device_has_them(cut):
    data = *hard(N), np.arange(N) * 8 // N
    status = jax.jit(lambda X, y, ids: rx.ols(X, y, cov=rx.Cluster(ids, n_clusters=7)).status)
    assert status(*map(cut, data)) == rx.Status.BAD_WEIGHTS


def test_gradients_of_a_batch_whose_rows_are_cut_too(cut):
    data = hard(1200, (4,))
    gradient = jax.jit(jax.grad(lambda X, y: rx.ols(X, y).t[:, 1].sum(), (0, 1)))
    with jax.set_mesh(cut.mesh):
        found = gradient(*(cut(x, "a", "b") for x in data))
    assert_same(found, gradient(*data))


def test_models_are_picked_and_reported_from_a_sharded_batch(cut):
    data = hard(24, (8,))
    fits, expected = rx.ols(*map(cut, data)), rx.ols(*data)
    assert_same([fits[3].p, fits[2:5].cov], [expected[3].p, expected[2:5].cov])
    assert_same(rx.adjust_p(fits.p, "holm"), rx.adjust_p(expected.p, "holm"))
    assert fits.summary() == expected.summary()


@pytest.mark.parametrize("name", [name for name in KERNELS if name != "simulate"])
def test_every_call_accepts_sharded_rows(cut, name):
    with jax.set_mesh(cut.mesh):
        assert jax.jit(KERNELS[name]).lower(*map(cut, hard(24))).as_text()


def test_a_mesh_shares_out_the_resamples_of_rows_that_lie_on_it(cut):
    data, options = hard(24), DRAWN | {"scheme": "wild"}
    found = rx.bootstrap(*map(cut, data), mesh=cut.mesh, **options)
    assert_same(found.samples, rx.bootstrap(*data, **options).samples)


def test_sharded_points_and_picks_pass_the_transfer_guard(cut):
    X, y = hard(24, (8,))
    sharded, expected = (cut(X), cut(y)), rx.ols(X, y)
    with jax.transfer_guard("disallow"):
        found = expected.predict(sharded[0]), rx.ols(*sharded)[1].coef
    assert_same(found, (expected.predict(X), expected[1].coef))
