"""Meshes of virtual devices, and of two processes. Each needs an interpreter of its own."""

import os
import socket
import subprocess
import sys

import pytest

PROGRAM = """
import sys
import jax, numpy as np
if len(sys.argv) > 1:
    address, process = sys.argv[1], int(sys.argv[2])
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
import regrax as rx

X, y = np.random.default_rng(0).normal(size=(2, 11, 20))

def work(mesh):
    return [
        rx.bootstrap(X[0], y[0], key=1, n_resamples=9001, interval="basic", mesh=mesh).samples,
        rx.simulate(jax.random.normal, key=2, n_replicates=13, mesh=mesh).values,
        rx.ols(X[..., None], y, mesh=mesh).se,
    ]

expected = work(None)
for devices in [jax.devices()] + ([] if len(sys.argv) > 1 else [jax.devices()[:2]]):
    mesh = jax.sharding.Mesh(np.reshape(devices, (2, -1)), ("a", "b"))
    for found, alone in zip(work(mesh), expected):
        np.testing.assert_allclose(found, alone, rtol=1e-10, atol=1e-13)
    print("agreed on", mesh.size)
if len(sys.argv) == 1:
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("a",), devices=jax.devices()[:2])):
        for found, alone in zip(work(mesh), expected):
            np.testing.assert_allclose(found, alone, rtol=1e-10, atol=1e-13)
"""

INSIDE_SHARD_MAP = """
import jax, numpy as np, regrax as rx
from jax.sharding import PartitionSpec
from jax_calls import KERNELS

jax.config.update("jax_enable_x64", True)
mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,))
rng = np.random.default_rng(0)
X, y = rng.normal(size=(2, 24, 2)), rng.normal(size=(2, 24))
X[1, :, 1] = X[1, :, 0] + 1e-4 * X[1, :, 1]

def simulated(X, y):
    def experiment(key):
        return rx.ols(X, y + jax.random.normal(key, y.shape)).p
    return rx.simulate(experiment, key=0, n_replicates=3)

def spread(function, shares_X):
    def on_device(X, y):
        return [leaf[None] for leaf in jax.tree.leaves(function(X[0], y[0]))]
    cut = PartitionSpec("a")
    specs = PartitionSpec() if shares_X else cut, cut
    return jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=cut))

for function in (KERNELS | {"simulate": simulated}).values():
    for shares_X in (False, True):
        spread(function, shares_X).lower(X, y)

# Only the second device's model needs refining.
gradient = jax.grad(lambda X, y: rx.ols(X, y, cov="HC3").p[1], (0, 1))
for function in (gradient, simulated):
    together = spread(function, False)(X, y)
    alone = jax.tree.leaves(jax.jit(jax.vmap(function))(X, y))
    for found, expected in zip(together, alone, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6)
print("agreed")
"""

ROWS_OF_TWO_PROCESSES = """
import sys
import jax, numpy as np
address, process = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
jax.config.update("jax_enable_x64", True)
import regrax as rx

rng = np.random.default_rng(0)
X, Y, ids = rng.normal(size=(3000, 2)), rng.normal(size=(3000, 3)), rng.integers(0, 9, 3000)
X[:, 1] = X[:, 0] + X[:, 1] / 1000
data = X, Y[:, 0], Y, ids

def errors(X, y, Y, ids):
    clustered = rx.ols(X, y, weights=1 + y * y, cov=rx.Cluster(ids, n_clusters=9))
    return clustered.se, rx.ols_outcomes(X, Y).se

for kind in jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto:
    rows = jax.NamedSharding(jax.make_mesh((2,), ("rows",), (kind,)), jax.P("rows"))
    halves = [x[1500 * process :][:1500] for x in data]
    cut = [jax.make_array_from_process_local_data(rows, x) for x in halves]
    for call in errors, jax.jit(errors):
        for found, expected in zip(call(*cut), errors(*data)):
            np.testing.assert_allclose(found, expected, rtol=1e-8)
print("agreed")
"""


def launch(devices, *arguments, program=PROGRAM):
    flags = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")} | flags
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.Popen(
        command, env=environment, text=True, stdout=-1, stderr=-1, cwd=os.path.dirname(__file__)
    )


def outputs(*processes):
    try:
        finished = [process.communicate(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()
    for process, (_, errors) in zip(processes, finished, strict=True):
        assert process.returncode == 0, errors
    return [output for output, _ in finished]


def test_one_two_and_eight_devices_agree():
    assert outputs(launch(8)) == ["agreed on 8\nagreed on 2\n"]


def test_every_call_works_inside_shard_map():
    assert outputs(launch(2, program=INSIDE_SHARD_MAP)) == ["agreed\n"]


@pytest.mark.parametrize("program", [PROGRAM, ROWS_OF_TWO_PROCESSES], ids=["mesh", "rows"])
def test_two_processes_agree_with_one(program):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    for output in outputs(*(launch(1, address, j, program=program) for j in "01")):
        assert "agreed" in output
