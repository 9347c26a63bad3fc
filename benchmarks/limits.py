"""Start-up times and peak memory, each in a new process. Run `python -m benchmarks.limits`."""

import subprocess
import sys

SET_UP = """
import resource, time
import jax, numpy as np
rng = np.random.default_rng(0)
X, y = rng.normal(size=(1000, 10)), rng.normal(size=1000)
def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
"""
IMPORT = "import regrax as rx"

# What is measured, its limit, the code before the measurement, and the code measured.
TIMES = [
    ("`import regrax`, after `import jax`", 0.1, "", IMPORT),
    ("first `ols`", 1, IMPORT, "rx.ols(X, y).coef"),
    ("first `bootstrap`", 2, IMPORT, "rx.bootstrap(X, y, key=0).conf_int()"),
    (
        "`regrax fit` on the bank example",
        3,
        "import subprocess, sys",
        "subprocess.run([sys.executable, '-m', 'regrax', 'fit', 'examples/bank_loans.csv', "
        "'--y', 'npl'], capture_output=True, check=True)",
    ),
    (
        "200 fits of 200 lengths from 50 to 5000",
        10,
        IMPORT,
        "for n in np.linspace(50, 5000, 200, dtype=int):\n"
        "    rx.ols(rng.normal(size=(n, 4)), rng.normal(size=n))",
    ),
]


def data(*shape):
    return f"X, y = rng.normal(size={shape}), rng.normal(size={shape[:-1]})"


def outcomes(n, k, m):
    return f"X, y = rng.normal(size={n, k}), rng.normal(size={n, m})"


EXPERIMENT = """
def experiment(key):
    rows = jax.random.normal(key, (50, 4))
    options = {"key": key, "n_resamples": 999, "interval": "percentile"}
    return rx.bootstrap(rows[:, 1:], rows[:, 0], **options).conf_int()
jax.config.update("jax_enable_x64", True)
"""
LABELS = "; labels = rng.integers(0, {}, len(y))"
PERCENTILE = "key=0, n_resamples=100_000, interval='percentile'"

# What is measured, the code before it, and the call. The first ten are ten times a published size.
LARGE = [
    ("100,000 pairs resamples, n=1000, k=10", "", f"bootstrap(X, y, {PERCENTILE})"),
    ("one fit, n=20,000,000, k=20", data(20_000_000, 20), "ols(X, y)"),
    (
        "1000 clusters, n=10,000,000, k=10",
        data(10**7, 10) + LABELS.format(1000),
        "ols(X, y, cov=rx.Cluster(labels))",
    ),
    (
        "wild cluster test, n=200,000, 999,999 draws",
        data(200_000, 10) + LABELS.format(50),
        "wild_test(X, y, 1, key=0, clusters=labels, n_resamples=999_999)",
    ),
    (
        "100,000 stationary block resamples, n=2000",
        data(2000, 5),
        f"bootstrap(X, y, scheme=rx.Blocks(20, 'stationary'), {PERCENTILE})",
    ),
    (
        "max-T, 50,000 outcomes, 1000 permutations",
        outcomes(100, 4, 50_000),
        "permutation_test(X, y, 1, key=0, n_resamples=1000)",
    ),
    ("200,000 outcomes, n=1000, k=10", outcomes(1000, 10, 200_000), "ols_outcomes(X, y)"),
    (
        "200,000 groups, 20,000,000 rows, k=5",
        data(20_000_000, 5) + LABELS.format(200_000),
        "ols_groups(X, y, labels)",
    ),
    ("1,000,000 windows of 250, k=5", data(10**6, 5), "ols_rolling(X, y, 250)"),
    (
        "2000 replicates of 999 resamples",
        EXPERIMENT,
        "simulate(experiment, key=0, n_replicates=2000)",
    ),
    ("1,000,000 stacked fits of n=100, k=5", data(10**6, 100, 5), "ols(X, y)"),
    (
        "1,000,000 workers and 10 years absorbed, n=10,000,000, k=5",
        data(10**7, 5) + "; worker, year = np.divmod(np.arange(len(y)), 10)",
        "ols(X, y, absorb=(worker, year), cov=rx.Cluster(worker))",
    ),
    (
        "10,000,000 resamples of n=100, k=4, with intervals",
        data(100, 4),
        "bootstrap(X, y, key=0, n_resamples=10**7); result.conf_int()",
    ),
    (
        "200 resamples of n=1,000,000, k=10",
        data(10**6, 10),
        "bootstrap(X, y, key=0, n_resamples=200)",
    ),
    (
        "100,000,000 replicates, running summaries",
        "",
        "simulate(jax.random.normal, key=0, n_replicates=10**8, keep_values=False)",
    ),
]


def printed(*lines):
    program = "\n".join([SET_UP, *lines])
    return [float(x) for x in subprocess.check_output([sys.executable, "-c", program]).split()]


def clocked(code):
    return "start = time.perf_counter()", code, "print(time.perf_counter() - start)"


def main():
    print("| | measured | limit |\n|-|-:|-:|")
    for name, limit, before, code in TIMES:
        median = sorted(printed(before, *clocked(code))[0] for _ in range(3))[1]
        print(f"| {name} | {median:.2f} s | {limit} s |", flush=True)
    print("\n| | warm, s | memory, MiB |\n|-|-:|-:|")
    for name, before, call in LARGE:
        code = f"result = rx.{call}"
        # A broadcast array takes less memory than its size says.
        held = "sum(x.nbytes for x in jax.tree.leaves(result) if 0 not in np.asarray(x).strides)"
        first = ("start = peak()", code, f"print(peak() - start - {held})", "del result")
        size, seconds = printed(IMPORT, before, *first, *clocked(code))
        print(f"| {name} | {seconds:.2f} | {size / 2**20:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
