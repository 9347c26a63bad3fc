"""`jax.export`: every call lowers for GPUs and TPUs, results serialise, and shapes may be open."""

import re

import jax
import numpy as np
import pandas as pd
import pytest
import reference
from jax_calls import KERNELS
from numpy.testing import assert_allclose
from samples import regression

import regrax as rx


def exported(function):
    data = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((24, 2), (24,))]
    leaves = jax.jit(lambda *data: jax.tree.leaves(function(*data)))
    return jax.export.export(leaves, platforms=["cuda", "tpu"])(*data).mlir_module()


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_export_with_highest_precision_and_no_callback(name):
    text = exported(KERNELS[name])
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []
    assert not re.search(r"custom_call.*(callback|lapack|cusolver)", text)


def through_bytes(function, *arguments):
    return jax.export.deserialize(jax.export.export(jax.jit(function))(*arguments).serialize()).call


@pytest.mark.parametrize("name", KERNELS)
def test_every_result_keeps_its_structure_through_serialisation(name):
    data = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((24, 2), (24,))]
    shapes = jax.eval_shape(KERNELS[name], *data)
    exported = jax.export.export(jax.jit(lambda results: results))(shapes)
    assert jax.export.deserialize(exported.serialize()).out_tree == jax.tree.structure(shapes)


def test_a_serialised_function_takes_a_formulas_fit():
    X, y = regression(0)
    fit = rx.ols("y ~ center(x) + g", pd.DataFrame({"x": X[:, 0], "g": ["a", "b"] * 15, "y": y}))
    with jax.enable_x64(True):
        again, p = through_bytes(lambda fit: (fit, fit.p), fit)(fit)
        assert_allclose(p, fit.p, 1e-9)
        assert_allclose(again.predict({"x": [1], "g": ["b"]}), fit.predict({"x": [1], "g": ["b"]}))


@pytest.mark.parametrize(
    ("sizes", "cov", "cases"),
    [
        ("n", "HC3", [(7,), (9001,)]),
        ("n", rx.NeweyWest(3), [(9,), (8200,)]),
        ("n", "clusters", [(40,), (5000,)]),
        ("b, 12", "classical", [(1, 12), (3000, 12)]),
        ("b, n", "HC1", [(1, 8), (70, 21)]),
    ],
)
def test_symbolic_batches_and_rows(sizes, cov, cases):
    def fitted(X, y, ids):
        own = rx.Cluster(ids, n_clusters=5) if cov == "clusters" else cov
        fit = rx.ols(X, y, cov=own, missing="drop")
        return fit, fit.p

    shape = jax.export.symbolic_shape(sizes)
    with jax.enable_x64(True):
        specs = [((*shape, 2), float), (shape, float), (shape[-1:], np.int32)]
        call = through_bytes(fitted, *(jax.ShapeDtypeStruct(*spec) for spec in specs))
        for *batch, n in cases:
            (X, y), ids = regression(n, n, 2, batch=tuple(batch)), np.arange(n, dtype=np.int32) % 5
            # The last model needs refining.
            last = (-1,) * len(batch)
            X[last][:, 1] = X[last][:, 0] + X[last][:, 1] / 1000
            fits, p = call(X, y, ids)
            for i in {(0,) * len(batch), last}:
                own = rx.Cluster(ids) if cov == "clusters" else cov
                expected = reference.least_squares(X[i], y[i], cov=own)
                assert fits.nobs[i] == n
                assert_allclose(fits.coef[i], expected.coef, 1e-9)
                assert_allclose(fits.se[i] ** 2, expected.variance, 1e-8)
                assert_allclose(p[i], rx.ols(X[i], y[i], cov=own).p, 1e-7)


def test_a_symbolic_batch_may_share_its_predictors():
    X, y = regression(0, batch=(5,))
    shape = jax.export.symbolic_shape("b, 30")
    call = through_bytes(lambda y: rx.ols(X[0], y).t, jax.ShapeDtypeStruct(shape, np.float32))
    assert_allclose(call(y.astype(np.float32)), rx.ols(X[0], y).t, 1e-4, 1e-4)
