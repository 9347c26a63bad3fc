"""Start-up times and peak memory, each in a new process. Run `python -m benchmarks.limits`."""

import subprocess
import sys

SET_UP = """
import os, resource, time
os.environ["REGRAX_CACHE_DIR"] = ""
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
        "`regrax fit` on the bank example, with no cache",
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
MEMORY = [
    (
        "10,000,000 resamples of n=100, k=4, with intervals",
        "",
        "result = rx.bootstrap(X[:100, :4], y[:100], key=0, n_resamples=10**7); result.conf_int()",
    ),
    (
        "200 resamples of n=1,000,000, k=10",
        "X, y = rng.normal(size=(10**6, 10)), rng.normal(size=10**6)",
        "result = rx.bootstrap(X, y, key=0, n_resamples=200)",
    ),
    (
        "1,000,000 stacked fits of n=100, k=5",
        "X, y = rng.normal(size=(10**6, 100, 5)), rng.normal(size=(10**6, 100))",
        "result = rx.ols(X, y)",
    ),
    (
        "100,000,000 replicates, running summaries",
        "",
        "result = rx.simulate(jax.random.normal, key=0, n_replicates=10**8, keep_values=False)",
    ),
]


def printed(*lines):
    program = "\n".join([SET_UP, *lines])
    return float(subprocess.check_output([sys.executable, "-c", program]))


def main():
    print("| | measured | limit |\n|-|-:|-:|")
    for name, limit, before, code in TIMES:
        clocked = (
            before,
            "start = time.perf_counter()",
            code,
            "print(time.perf_counter() - start)",
        )
        median = sorted(printed(*clocked) for _ in range(3))[1]
        print(f"| {name} | {median:.2f} s | {limit} s |", flush=True)
    for name, before, code in MEMORY:
        extra = "print(peak() - start - sum(x.nbytes for x in jax.tree.leaves(result)))"
        mebibytes = printed(IMPORT, before, "start = peak()", code, extra) / 2**20
        print(f"| {name} | {mebibytes:,.0f} MiB | 1,024 MiB |", flush=True)


if __name__ == "__main__":
    main()
