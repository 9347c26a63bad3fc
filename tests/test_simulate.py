import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import regrax as rx
from regrax.simulation import replicates


def t_test(key, slope, n):
    x = np.linspace(-1, 1, n)
    fit = rx.ols(x, slope * x + jax.random.normal(key, (n,)))
    return {"slope": fit.coef[1], "p": fit.p[1], "interval": fit.conf_int(0.9)[1]}


def test_the_t_test_has_its_size_and_the_power_of_the_noncentral_t():
    slopes, sizes = np.array([0, 0.5, 1]), np.array([8, 20])
    study = rx.simulate(t_test, key=0, n_replicates=20_000, grid={"slope": slopes, "n": sizes})
    se = np.array([1 / np.linalg.norm(np.linspace(-1, 1, n)) for n in sizes])
    critical, shift = stats.t.ppf(0.975, sizes - 2), slopes[:, None] / se
    power = sum(stats.nct.sf(critical, sizes - 2, side * shift) for side in (1, -1))
    known = [
        (study.rejection_rate("p"), power),
        (study.coverage("interval", truth="slope"), 0.9),
        (study.bias("slope", truth="slope"), 0),
        (study.rmse("slope", truth="slope"), se),
        (study.sd("slope"), se),
    ]
    for measure, truth in known:
        assert np.all(abs(measure.value - truth) < 3.5 * measure.mc_error)
    assert_allclose(known[0][0].mc_error, np.sqrt(power * (1 - power) / 20_000), rtol=0.05)
    assert_allclose(known[3][0].mc_error[0], se / np.sqrt(2 * 20_000), rtol=0.05)
    frame = known[0][0].to_frame()
    assert frame.query("slope == 1 and n == 8")["rejection_rate"].item() == known[0][0].value[2, 0]
    assert "interval[1]" in pickle.loads(pickle.dumps(study)).summary()


def lognormal(key, scale=1.0):
    value = jnp.exp(scale * jax.random.normal(key))
    return {"value": jnp.where(value > 5, jnp.nan, value), "small": value < 1}


def test_replicates_have_their_own_keys_whatever_the_chunks():
    key = jax.random.key(9)
    expected = jax.vmap(lambda i: lognormal(jax.random.fold_in(key, i)))(jnp.arange(1001))
    for options in ({"key": 9}, {"key": key, "batch_size": 3}):
        study = rx.simulate(lognormal, n_replicates=1001, **options)
        assert_allclose(study.values["value"], expected["value"], 1e-6)
    assert study.mean("value").n_failed == np.isnan(expected["value"]).sum() > 0


def test_running_summaries_equal_those_of_all_values(monkeypatch):
    monkeypatch.setattr(replicates, "_BLOCKS_PER_ROUND", 2)
    options = {"key": 1, "n_replicates": 1001, "grid": {"scale": [0.5, 1]}, "batch_size": 3}
    kept, running = (rx.simulate(lognormal, keep_values=x, **options) for x in (True, False))
    assert running.values is None
    for summary in (
        lambda s: s.rmse("value", truth=1),
        lambda s: s.bias("value", truth="scale"),
        lambda s: s.coverage("small"),
    ):
        assert_allclose(jax.tree.leaves(summary(running)), jax.tree.leaves(summary(kept)), 1e-10)
    with pytest.raises(ValueError, match="must return whether the test rejects"):
        running.rejection_rate("value")
    with pytest.raises(ValueError, match="Did you mean 'value'"):
        kept.mean("values")


def test_floats_share_a_trace_unless_they_set_a_shape_and_a_second_call_needs_none():
    traces = []

    def experiment(key, scale, n):
        traces.append(n)
        return scale * jax.random.normal(key, (n,)).sum()

    for key in (0, 1):
        rx.simulate(experiment, key=key, n_replicates=10, grid={"scale": [1, 2.5], "n": [2, 3]})
    assert traces == [2, 3]
    sized = rx.simulate(
        lambda key, n: jnp.ones(int(n)).sum(), key=0, n_replicates=2, grid={"n": [1e1, 2e1]}
    )
    assert_array_equal(sized.mean().value, [10, 20])


def test_a_bootstrap_inside_gets_each_replicates_key():
    x = np.linspace(0, 1, 12)

    def experiment(key):
        return rx.bootstrap(x, np.sin(9 * x), key=key, n_resamples=50, interval="normal").se

    values = rx.simulate(experiment, key=0, n_replicates=5).values
    assert len(np.unique(values[:, 0])) == 5
    assert_allclose(values[3], experiment(jax.random.fold_in(jax.random.key(0), 3)), 1e-4)


def test_gradients_reach_what_the_experiment_closes_over():
    def spread(scale):
        return (
            rx.simulate(lambda key: scale * jax.random.normal(key), key=0, n_replicates=50)
            .sd()
            .value
        )

    assert_allclose(jax.jit(jax.grad(spread))(2.0), spread(1.0), 1e-5)


def test_impossible_studies_are_refused():
    with pytest.raises(MemoryError, match="keep_values=False"):
        rx.simulate(lambda key: jnp.zeros(10**5), key=0, n_replicates=10**9)
    with pytest.raises(ValueError, match="same shapes"):
        rx.simulate(lambda key, n: jnp.zeros(n), key=0, n_replicates=1, grid={"n": [1, 2]})


def test_progress_is_shown_only_where_it_is_wanted(capsys):
    rx.simulate(lognormal, key=9, n_replicates=1001)
    assert capsys.readouterr().err == ""
    rx.simulate(lognormal, key=9, n_replicates=1001, progress=True)
    assert "100%" in capsys.readouterr().err


BETAS = np.array([[0.0, 1.0], [2.0, 0.0]])


@pytest.mark.parametrize(
    "betas", [list(BETAS), BETAS, jnp.asarray(BETAS), BETAS.astype(int), [*map(pd.Series, BETAS)]]
)
def test_arrays_in_the_grid_stay_arrays(betas, tmp_path):
    def experiment(key, beta):
        return {"double": 2 * beta, "zero": beta == 0}

    made = rx.simulate(experiment, key=0, n_replicates=2, grid={"beta": betas})
    made.save(tmp_path / "study")
    loaded = rx.load(tmp_path / "study")
    assert jax.tree.structure(loaded) == jax.tree.structure(made)
    for study in (made, loaded):
        assert_array_equal(study.grid["beta"][1] * 2, [4, 0])
        assert_array_equal(study.values["zero"][:, 0], BETAS == 0)
        bias = jax.jit(lambda study: study.bias("double", truth="beta"))(study)
        assert_array_equal(bias.value, BETAS)
        assert bias.to_frame().groupby("beta").bias.sum().to_dict() == {(0, 1): 1, (2, 0): 2}


def test_a_grid_of_jax_arrays_works_on_a_mesh_and_under_a_trace():
    grid = {"beta": jnp.asarray(BETAS), "scale": jnp.ones(1), "other": [jax.random.key(1)]}

    def means(key, **options):
        def experiment(key, beta, scale, other):
            return scale * beta

        study = rx.simulate(experiment, key=key, n_replicates=2, grid=grid, **options)
        return study.mean().value[:, 0, 0]

    assert_array_equal(jax.jit(means)(0), BETAS)
    assert_array_equal(means(0, mesh=jax.sharding.Mesh(jax.devices(), ("devices",))), BETAS)


def test_float_arrays_of_one_shape_share_a_trace_unless_their_values_are_needed():
    traces = []

    def total(key, beta):
        traces.append(beta.shape)
        return beta.sum()

    def means(experiment, betas):
        return rx.simulate(experiment, key=0, n_replicates=2, grid={"beta": betas}).mean().value

    assert_array_equal(means(total, [*BETAS, np.ones(3)]), [1, 2, 3])
    assert traces == [(2,), (3,)]
    assert_array_equal(means(lambda key, beta: beta[beta != 0][0], BETAS), [1, 2])
    assert_array_equal(means(lambda key, beta: np.linalg.norm(beta), BETAS), [1, 2])


def test_containers_in_the_grid_keep_their_kind_and_are_copied():
    seen, array = [], np.arange(2)
    values = [[1, 2], (1, 2), {"a": array}, ([array], "b"), jax.random.key(1)]
    expected = repr(values)
    study = rx.simulate(
        lambda key, x: seen.append(x) or 0, key=0, n_replicates=1, grid={"x": values}
    )
    array[:] = 9
    assert repr(seen) == repr(list(study.grid["x"])) == expected
    with pytest.raises(TypeError, match=r"grid\['x'\].*unhashable type: 'set'"):
        rx.simulate(lambda key, x: 0, key=0, n_replicates=1, grid={"x": [{1}]})
    ragged = rx.simulate(lambda key, x: 0, key=0, n_replicates=1, grid={"x": [[1], [1, 2]]})
    with pytest.raises(ValueError, match="different shapes"):
        ragged.bias(truth="x")


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_rbg_keys_give_each_replicate_its_own_draws_whatever_the_chunks(impl):
    def inside(key):
        return jax.random.bits(jax.random.key(jax.random.bits(key, dtype="uint32"), impl=impl))

    mesh = jax.sharding.Mesh(jax.devices(), ("devices",))
    for experiment, key in (
        (jax.random.bits, jax.random.key(3, impl=impl)),
        (inside, jax.random.key(3)),
    ):
        expected = [experiment(jax.random.fold_in(key, i)) for i in range(7)]
        for options in ({}, {"batch_size": 1}, {"batch_size": 3}, {"mesh": mesh}):
            study = functools.partial(rx.simulate, experiment, n_replicates=7, **options)
            assert_array_equal(study(key=key).values, expected)
        traced = functools.partial(rx.simulate, experiment, n_replicates=7)
        assert_array_equal(jax.jit(traced)(key=key).values, expected)
