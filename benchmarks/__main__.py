"""Time regrax beside whichever peers are installed, and print a Markdown table."""

import argparse
import importlib
import json
import multiprocessing
import os
import pkgutil
import platform
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax

from benchmarks import jobs
from benchmarks.harness import Job, run
from benchmarks.records import COLUMNS, Record, family_of, heading, table_row


def all_jobs() -> list[Job]:
    modules = [f"{jobs.__name__}.{found.name}" for found in pkgutil.iter_modules(jobs.__path__)]
    return [job for module in modules for job in importlib.import_module(module).JOBS]


def measure(names: list[str], variants: bool, log: Path | None) -> None:
    for job in (job for job in all_jobs() if job.name in names):
        for sizes in [{}, *(job.variants if variants else [])]:
            contest = job.build(**sizes)
            for outcome in run(contest):
                if isinstance(outcome, str):
                    print(table_row([job.name, contest.size, outcome]), flush=True)
                    continue
                peer, times = outcome.peer, (outcome.theirs, outcome.ours, outcome.first)
                record = Record(job.name, contest.size, peer.name, *times, peer.target, bool(sizes))
                print(table_row(record.cells()), flush=True)
                if log is not None:
                    with log.open("a") as file:
                        print(json.dumps(record._asdict()), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("words", nargs="*", help="run the jobs whose names hold any of these")
    parser.add_argument("--variants", action="store_true", help="run other sizes and inputs too")
    parser.add_argument("--log", type=Path, help="add the figures to this file, for the page")
    options = parser.parse_args()
    versions = f"JAX {jax.__version__}, Python {platform.python_version()}"
    print(f"{versions}, {jax.devices()[0].device_kind}, {os.cpu_count()} cores\n")
    print(heading(COLUMNS), flush=True)
    families: dict[str, list[str]] = {}
    for job in all_jobs():
        if not options.words or any(word in job.name for word in options.words):
            families.setdefault(family_of(job.name), []).append(job.name)
    # A new process for each job, so that its first call compiles everything that it needs.
    task = importlib.import_module("benchmarks.__main__").measure
    for names in families.values():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(task, names, options.variants, options.log).result()


if __name__ == "__main__":
    main()
