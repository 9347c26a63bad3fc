"""Kernels at their edges, and under JAX's settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_matches
from samples import flagged, regression

import regrax as rx
from regrax.backend.control import precisely
from regrax.linalg.elimination import eliminate


@pytest.mark.parametrize(("batch", "size"), [((2, 64), 5), ((3,), 39), ((), 450)])
def test_batches_of_eliminations_equal_cholesky(batch, size):
    columns = np.random.default_rng(0).normal(size=(*batch, size, 3 * size))
    columns[..., 2, :] = columns[..., 0, :] - columns[..., 1, :]
    grams, others = columns @ columns.mT, np.delete(columns, 2, axis=-2)

    def factors(gram):
        swept = eliminate(gram, jnp.full(size, 1e-9))
        return swept.triangle, swept.whitener

    for _ in batch:
        factors = jax.vmap(factors)
    with jax.enable_x64(True):
        triangle, whitener = map(np.asarray, jax.jit(factors)(grams))
    kept = np.delete(np.delete(triangle, 2, axis=-1), 2, axis=-2)
    assert_allclose(kept, np.linalg.cholesky(others @ others.mT).mT, atol=1e-11)
    identity = np.diag(np.arange(size) != 2)
    assert_allclose(whitener.mT @ grams @ whitener - identity, 0, atol=1e-12)


@pytest.mark.parametrize("size", [5, 75])
def test_the_derivative_of_an_elimination_is_its_finite_difference(size):
    columns, move = np.random.default_rng(0).normal(size=(2, size, 3 * size))
    for matrix in (columns, move):
        matrix[2] = matrix[0] - matrix[1]

    def tableau(step):
        moved = columns + step * move
        return eliminate(moved @ moved.T, np.full(size, 1e-9)).tableau

    with jax.enable_x64(True):
        slope = jax.jit(jax.jacfwd(tableau))(0.0)
    # Entries of about 3 * size are rounded, and then divided by the step.
    rounding = 30 * size * np.finfo(float).eps / 1e-5
    assert_allclose(slope, (tableau(1e-5) - tableau(-1e-5)) / 2e-5, atol=rounding)


def test_small_fits_work_under_a_users_mesh():
    X, y = regression(0)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], ("a",))):
        fit = rx.ols(X, y)
    assert_matches(fit, reference.fit(X, y))


def test_small_fits_work_with_jit_switched_off():
    X, y = regression(0, k=1)
    with jax.disable_jit():
        assert_allclose(rx.ols(X, y).se, reference.fit(X, y).se, 1e-10)


def test_small_float32_arrays_stay_float32_on_the_default_device():
    X, y = regression(0)
    with jax.enable_x64(True):
        fit = rx.ols(jnp.asarray(X, np.float32), jnp.asarray(y, np.float32))
    for values in (fit.coef, fit.p):
        assert (values.dtype, values.devices()) == (np.float32, {jax.devices()[0]})
    assert_allclose(fit.coef, reference.fit(X, y).coef, 1e-4)


def test_a_constant_response_needs_no_refinement(monkeypatch):
    monkeypatch.setattr("regrax.many.models.refined", None)
    with flagged():
        fit = rx.ols(regression(0)[0], np.full(30, 0.1))
    assert fit.status == rx.Status.CONSTANT_Y
    assert_array_equal(fit.coef, [0.1, 0, 0, 0])


def test_opposite_extreme_units_give_no_made_up_t():
    X, y = regression(0)
    with flagged():
        fit = rx.ols(X * 1e200, y * 1e-200)
    assert fit.status & rx.Status.INACCURATE
    assert np.isnan(fit.t[1:]).all()


def test_a_batch_in_which_nearly_all_models_need_refining():
    X, y = regression(0, batch=(400,))
    y = X.sum(axis=-1) + 1e-5 * y
    y[-1] = regression(1)[1]
    fit = rx.ols(X, y, batch_size=2)
    for model in (0, 398, 399):
        assert_matches(fit[model], reference.fit(X[model], y[model]), rtol=1e-7)


def test_a_closed_over_array_may_have_missing_rows():
    X, y = (jnp.asarray(x, np.float32) for x in regression(0))
    X = X.at[3, 1].set(np.nan)
    assert jax.jit(lambda y: rx.ols(X, y, missing="drop").n_dropped)(y) == 1


def test_a_batch_of_eliminations_is_differentiated_under_strict_broadcasting():
    def last_pivots(grams):
        return jax.vmap(precisely(lambda gram: eliminate(gram, jnp.zeros(2)).pivots[1]))(
            grams
        ).sum()

    with jax.numpy_rank_promotion("raise"):
        gradient = jax.jit(jax.grad(last_pivots))(
            jnp.tile(jnp.array([[2.0, 1], [1, 2]]), (3, 1, 1))
        )
    assert_allclose(gradient, np.tile([[0.25, -0.5], [-0.5, 1]], (3, 1, 1)), 1e-6)
