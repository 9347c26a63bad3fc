"""How work is run changes nothing but the time: in NumPy or compiled, padded, cut or retried."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from samples import clusters, flagged, regression

import regrax as rx
from regrax.backend import profile
from regrax.backend.arrays import Attempt, Constant
from regrax.resampling import padding
from regrax.runtime import programs, work
from regrax.runtime.fallback import fallback
from regrax.runtime.mapping import map_chunks

COMPILATIONS = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: COMPILATIONS.extend([event] * ("backend_compile" in event))
)


def compilations(call):
    before = len(COMPILATIONS)
    call()
    return len(COMPILATIONS) - before


def test_everyday_work_compiles_nothing():
    (X, y), ids = regression(0, 200), clusters(0, 200)
    frame = pd.DataFrame(X, columns=list("abc")).assign(y=y, g=ids, near=X[:, 0] + X[:, 1] / 1e5)

    def work():
        for cov in ("classical", "HC3", rx.Cluster("g", "CR2"), rx.NeweyWest()):
            fit = rx.ols("y ~ a + near + I(c**2)", frame, cov=cov)
            assert "near" in fit.summary()
            fit.prediction(frame).pred_int(), fit.anova("II").p, fit.wald_test("a").p
            fit.vif, fit.condition_number(), fit.cov
        rx.influence(X, y).summary(), rx.diagnose(X, y).summary()
        rx.ols(X, [y, y**2]).coef, rx.ols_stream([(X, y), (X, y)]).coef

    assert compilations(work) == 0
    assert compilations(lambda: jax.jit(lambda x: x + 1)(1)) == 1


def with_rows(call, n, k, count):
    X, y = regression(n, n, k)
    return call(X, y, np.arange(n) % (n // 10), {"key": 0, "n_resamples": count})


def bootstrap(scheme, **options):
    def call(X, y, ids, drawn):
        own = {name: option(len(y)) for name, option in options.items()}
        return rx.bootstrap(X, y, scheme=scheme(ids), **own, **drawn).conf_int()

    return call


RESAMPLED = {
    "pairs": bootstrap(lambda _: "pairs"),
    "frequencies": bootstrap(lambda _: "residual", frequencies=lambda n: np.arange(n) % 3 + 1),
    "strata": bootstrap(lambda ids: rx.Pairs(strata=ids)),
    "clusters": bootstrap(rx.Pairs),
    "bayesian": bootstrap(lambda _: "bayesian"),
    "residual": bootstrap(lambda _: "residual"),
    "wild": bootstrap(lambda _: "wild"),
    "wild clusters": bootstrap(lambda ids: rx.Wild(ids, "normal")),
    "blocks": bootstrap(lambda _: rx.Blocks(kind="stationary")),
    "wild test": lambda X, y, ids, drawn: rx.wild_test(X, y, 1, clusters=ids, **drawn).conf_int(),
    "permutation test": lambda X, y, _, drawn: rx.permutation_test(X, y**3, 1, **drawn).p,
}


@pytest.mark.parametrize("name", RESAMPLED)
def test_nearby_shapes_share_compiled_code_and_give_what_their_own_would(name, monkeypatch):
    with_rows(RESAMPLED[name], 158, 3, 1500)
    found = []
    assert compilations(lambda: found.append(with_rows(RESAMPLED[name], 151, 2, 1400))) == 0
    monkeypatch.setattr(padding, "_MOST_DRAWS", 0)
    assert_allclose(found[0], with_rows(RESAMPLED[name], 151, 2, 1400), 1e-9)


def _applied(function, values):
    return function.value(values)


def test_only_so_many_programs_are_kept():
    def run(number):
        def function(values):
            return values + number

        # Tracing alone is enough to fill the cache.
        call = programs.compiled(_applied)
        jax.eval_shape(lambda x: call(Constant(function), x), np.ones(2))
        return function

    def statistic(fit):
        return fit.r2

    rx.jackknife(*regression(0), statistic=statistic)
    first = weakref.ref(statistic)
    del statistic
    gc.collect()
    assert first() is not None
    for number in range(programs.MOST_PROGRAMS):
        run(number)
    gc.collect()
    assert first() is None


def _copied(positions, chunk):
    return chunk, positions


@pytest.mark.parametrize("order", "CF")
def test_blocks_arrive_whole_at_every_alignment(order):
    memory = np.random.default_rng(0).integers(0, 256, 1100).astype(np.uint8)
    some = work.Work(331, 1, work.Schedule(batch_size=4))
    for offset in range(65):
        items = memory[offset : offset + 993].reshape(331, 3, order=order)
        copy, positions = map_chunks(_copied, some, items)
        assert_array_equal(copy, items)
        assert_array_equal(positions, np.arange(331))


@pytest.mark.parametrize("way", ["numpy", "device", "jit", "vmap"])
@pytest.mark.parametrize("count", [1, 5, 300])
def test_the_fallback_replaces_just_what_is_not_trusted(way, count):
    values = np.arange(count, dtype=np.float32)

    def mended(trusted):
        xp = np if way == "numpy" else jnp
        return fallback(Attempt(xp.array(values), trusted), lambda at: -1 - xp.asarray(values)[at])

    masks = np.random.default_rng(0).random((3, count)) < [[0], [0.9], [1]]
    each = {"numpy": mended, "device": lambda x: mended(jnp.asarray(x)), "jit": jax.jit(mended)}
    found = jax.vmap(mended)(masks) if way == "vmap" else [each[way](mask) for mask in masks]
    assert_array_equal(found, np.where(masks, values, -1 - values))


@pytest.fixture(params=["numpy", "blocks", "accelerator"])
def on_device(request, monkeypatch):
    """Short steps, so that a few rows take many, each run in one of the runtime's ways."""
    small = profile._cpu()._replace(step_bytes=1 << 12, longest_sum=64, steps_per_block=2)
    if request.param == "accelerator":
        small = profile._accelerator()._replace(step_bytes=1 << 14)
    monkeypatch.setattr(profile, "_cpu", lambda: small)
    if request.param == "blocks":
        monkeypatch.setattr(work, "_MOST_NUMPY_BYTES", 0)
    with jax.enable_x64(True):
        tied = request.param == "accelerator"
        yield (lambda x: jax.device_put(x, jax.devices()[0])) if tied else np.asarray


def test_long_sums_with_overlap_count_each_row_once(on_device):
    X, y = regression(1, 2501, 2)
    expected = reference.least_squares(X, y, cov=rx.NeweyWest(5))
    fit = rx.ols(on_device(X), on_device(y), cov=rx.NeweyWest(5))
    assert fit.nobs == 2501
    assert_allclose(fit.coef, expected.coef, 1e-11)
    assert_allclose(fit.se**2, expected.variance, 1e-10)


def test_blocks_of_models_are_joined_and_mended_in_order(on_device):
    X, y = regression(0, 20, 2, batch=(101,))
    X[::4, :, 1] = X[::4, :, 0]
    with flagged():
        fits = rx.ols(on_device(X), on_device(y))
    assert_array_equal(fits.rank, 2 + (np.arange(101) % 4 > 0))
    expected = [reference.least_squares(*model).coef for model in zip(X, y, strict=True)]
    assert_allclose(fits.coef, expected, 1e-9)


@pytest.mark.parametrize("call", [rx.ols, rx.influence, rx.jackknife, rx.bootstrap])
def test_a_result_shares_no_memory_with_the_arguments(call):
    (X, y), frequencies, key = regression(0), np.arange(30.0) % 3 + 1, np.array([0, 1], np.uint32)
    options = {"key": key, "n_resamples": 9} if call is rx.bootstrap else {}
    for leaf in jax.tree.leaves(call(X, y, frequencies=frequencies, **options)):
        assert not any(np.shares_memory(leaf, x) for x in (X, y, frequencies, key))
        assert isinstance(leaf, np.generic) or leaf.ndim > 0


def test_threads_that_need_one_program_compile_it_once():
    some = work.Work(1000, 1, work.Schedule(batch_size=2))
    assert compilations(lambda: map_chunks(_copied, some, np.ones((1000, 7)))) == 1


def with_methods(X, y, cov):
    fit = rx.ols(X, y, cov=cov, weights=1 + y * y)
    tests = fit.wald_test("x1"), fit.anova("II"), fit.prediction(X[:2])
    return fit, tests, fit.cov, fit.vif, fit.condition_number(), fit.conf_int()


IDS, DRAWN = clusters(0), {"key": 0, "n_resamples": 19}
CALLS = {
    "classical": lambda X, y: with_methods(X, y, "classical"),
    "HC3": lambda X, y: with_methods(X, y, "HC3"),
    "CR2": lambda X, y: with_methods(X, y, rx.Cluster(IDS, "CR2")),
    "NeweyWest": lambda X, y: with_methods(X, y, rx.NeweyWest()),
    "no intercept": lambda X, y: rx.ols(X, y, intercept=False, cov=rx.Cluster((IDS, IDS % 3 + 7))),
    "refined": lambda X, y: rx.ols(X, X.sum(axis=1) + y / 1000, frequencies=IDS),
    "diagnostics": lambda X, y: (rx.influence(X, y), rx.diagnose(X, y, intercept=False)),
    "outcomes": lambda X, y: rx.ols_outcomes(X[:, :1], X[:, 1:], missing="drop"),
    "scan": lambda X, y: rx.ols_scan(X[:, 1:], y, X[:, 0]),
    "subsets": lambda X, y: rx.ols_subsets(X, y, "all"),
    "stream": lambda X, y: rx.ols_stream([(X, y), (X, -y)]),
    "bootstrap": lambda X, y: rx.bootstrap(X, y, scheme=rx.Blocks(), **DRAWN),
    "tests": lambda X, y: (rx.wild_test(X, y, 1, **DRAWN), rx.permutation_test(X, y, 1, **DRAWN)),
}


@pytest.mark.parametrize("name", CALLS)
def test_numpy_gives_float32_arrays_the_types_that_a_trace_does(name):
    """With x64 on, a value that NumPy widened by mistake would stay wide."""
    X, y = (jnp.asarray(x, np.float32) for x in regression(0))

    def types(results):
        floats = [x for x in jax.tree.leaves(results) if jnp.issubdtype(x.dtype, jnp.floating)]
        return [(x.shape, x.dtype) for x in floats]

    with jax.enable_x64(True), flagged():
        assert types(CALLS[name](X, y)) == types(jax.eval_shape(CALLS[name], X, y))


@pytest.mark.parametrize(("n", "count"), [(90, 5000), (40_000, 12)])
def test_data_that_a_float32_program_closed_over_keep_their_digits(n, count):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(count, n, 2)), rng.normal(size=n)
    first = X[0]

    def results(first, y):
        return rx.ols(X, y).coef, rx.bootstrap(first, y, key=0, n_resamples=200).samples

    expected = results(first.copy(), y.copy())
    with jax.enable_x64(False):
        users_own = jax.jit(lambda shift: (first + shift, y + shift))
        users_own(1.0)
        jax.tree.map(assert_array_equal, results(first, y), expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_mesh_of_one_device(axis):
    data = np.random.default_rng(0).normal(size=(6, 50, 3)).astype(np.float32)
    mesh = jax.make_mesh((1,), ("devices",), (jax.sharding.AxisType.Explicit,))
    cut = jax.device_put(data, jax.NamedSharding(mesh, jax.P(*[None] * axis, "devices")))

    def p_values(data):
        return rx.ols(data[..., 1:], data[..., 0], cov="HC3").p

    for run in (p_values, jax.jit(p_values)):
        assert_allclose(run(cut), p_values(data), atol=1e-4)


def test_one_index_picks_models_with_x64_off_and_then_on():
    X, y = (x.astype(np.float32) for x in regression(0))
    chosen = np.array([2, 0])
    for wide in (False, True):
        with jax.enable_x64(wide):
            fits = rx.ols(jnp.asarray(X), jnp.stack([y, 2 * y, 3 * y]))
            picked = jax.jit(lambda fits: fits[chosen].coef)(fits)
            assert_array_equal(picked, np.asarray(fits.coef)[chosen])
