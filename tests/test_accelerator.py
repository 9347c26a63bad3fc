"""What an accelerator would run, on the CPU; and JAX's guards against transfers and NaN."""

import jax
import numpy as np
import pytest
import reference
from jax_calls import KERNELS
from numpy.testing import assert_allclose
from samples import regression

import regrax as rx
from regrax.backend import placement, profile
from regrax.runtime import work

# These two are JAX's own transformations of a call.
CALLS = [name for name in KERNELS if name not in ("gradient", "simulate")]


@pytest.fixture
def as_accelerator(monkeypatch):
    def use(**changes):
        chosen = profile._accelerator()._replace(**changes)
        monkeypatch.setattr(profile, "_cpu", lambda: chosen)

    return use


def observable(results):
    """Results on the host may be padded, or hold another basis of the same fit."""
    found = []
    for result in jax.tree.leaves(results, is_leaf=lambda x: hasattr(x, "summary")):
        names = ("coef", "se", "p", "f", "cooks_d", "durbin_watson", "status")
        found += [getattr(result, x) for x in names if hasattr(result, x)] or [result]
    return found


@pytest.mark.parametrize("name", CALLS)
def test_device_arrays_give_the_hosts_answers_and_trip_no_guard(name, as_accelerator):
    data = regression(0, 24, 2)
    expected = observable(KERNELS[name](*data))
    with jax.enable_x64(True):
        on_device = jax.device_put(data)
        as_accelerator()
        with jax.transfer_guard("disallow"), jax.debug_nans(True):
            found = observable(KERNELS[name](*on_device))
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, 1e-8, 1e-11)


@pytest.mark.parametrize("name", CALLS)
def test_small_jax_arrays_on_the_cpu_trip_no_guard(name):
    data = jax.device_put([x.astype(np.float32) for x in regression(0, 24, 2)])
    with jax.transfer_guard("disallow"), jax.debug_nans(True):
        assert all(isinstance(x, jax.Array) for x in observable(KERNELS[name](*data)))


def test_debug_nans_is_silent_in_a_trace_and_its_gradient():
    X, y = regression(0)

    def loss(y):
        fit = rx.ols(X, y, cov="HC3")
        return fit.p.sum() + fit.conf_int().sum() + fit.vif[1:].sum()

    with jax.debug_nans(True):
        assert np.isfinite(jax.jit(jax.grad(loss))(y)).all()


def test_a_batch_on_the_device_is_read_from_twice(as_accelerator, monkeypatch):
    """Once to learn that no model needs refining, and once for the status."""
    data, reads = jax.device_put(regression(0, batch=(300,))), []
    as_accelerator(step_bytes=1 << 14)
    monkeypatch.setattr(placement, "default_platform", lambda: "gpu")
    monkeypatch.setattr(jax, "device_get", lambda x: reads.append(x.dtype) or np.asarray(x))
    rx.ols(*data)
    assert reads == [bool, np.int32]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("room", [1 << 30, 1000])
def test_numpy_rows_are_uploaded_once_for_all_passes(order, room, as_accelerator, monkeypatch):
    X, y = regression(0, 9000, 2)
    X, sent, put = np.array(X @ [[1, 1], [0, 1e-4]], order=order), [], jax.device_put
    as_accelerator(step_bytes=1 << 16, uploaded_bytes=room)
    monkeypatch.setattr(work, "_MOST_NUMPY_BYTES", 0)
    monkeypatch.setattr(jax, "device_put", lambda x: sent.append(np.size(x)) or put(x))
    fit = rx.ols(X, y, cov="HC1")
    assert isinstance(fit.se, np.ndarray)
    assert_allclose(fit.se**2, reference.least_squares(X, y, cov="HC1").variance, 1e-7)
    # Without room they go block by block, with each launch.
    assert [size for size in sent if size >= 9000] == ([18_000, 9000] if room > 1000 else [])


def test_float32_keeps_its_digits_in_long_steps(as_accelerator):
    """The bound is that on one pass in float32. Columns of one sign make running sums drift."""
    rng, n = np.random.default_rng(0), 3_000_000
    X = rng.random((n, 2), np.float32)
    X[0], ids = 0, np.arange(n) % 20
    Y = (1 + X.sum(axis=1, keepdims=True) + rng.normal(size=(n, 2))).astype(np.float32)

    def fitted(X, Y):
        fits = rx.ols(X, Y[:, 0]), rx.ols_outcomes(X, Y)
        clustered = rx.ols(X, Y[:, 1], cov=rx.Cluster(ids, "CR2"))
        return [*(x for fit in fits for x in (fit.coef, fit.se)), clustered.se]

    expected = fitted(X, Y)
    as_accelerator()
    for found, wanted in zip(fitted(*jax.device_put((X, Y))), expected, strict=True):
        assert_allclose(found, wanted, 3e-5)
