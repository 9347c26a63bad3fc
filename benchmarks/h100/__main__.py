"""Compile every call for an H100, and print its launches, waits, bytes and scratch memory.

It fails if a call does not compile, or passes its budget of launches, waits or memory.
"""

import argparse
import collections
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax

from benchmarks.h100 import card, hlo
from benchmarks.h100.counts import Counts, Event, events
from benchmarks.h100.jobs import JOBS
from benchmarks.records import figure, heading, table_row

PAGE = Path(__file__).resolve().parents[2] / "docs" / "devices.md"
COLUMNS = ["job", "launches", "waits", "GB moved", "scratch, MiB", "modelled ms", "budget"]


def measured(position: int) -> tuple[list[Event], int]:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    program = card.compiled(JOBS[position].function, JOBS[position].shapes)
    found = list(events(hlo.computations(program.as_text())))
    return found, program.memory_analysis().temp_size_in_bytes


def costliest(found: list[Event], count: int) -> list[str]:
    alike = collections.defaultdict(list)
    for event in found:
        alike[event.name].append(event)
    totals = {name: Counts.of(some) for name, some in alike.items()}
    worst = sorted(totals.items(), key=lambda item: -item[1].seconds)[:count]
    return [
        f"    {1e3 * x.seconds:.3g} ms, {x.launches + x.waits:,} of {name}" for name, x in worst
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.h100", description=__doc__)
    parser.add_argument("words", nargs="*", help="compile the jobs whose names hold any of these")
    parser.add_argument("--kernels", type=int, default=0, help="list so many of the costliest")
    parser.add_argument("--page", action="store_true", help="write the table into the manual")
    options = parser.parse_args()
    words = options.words or [""]
    chosen = [j for j, job in enumerate(JOBS) if any(word in job.name for word in words)]
    over, lines = [], [heading(COLUMNS, texts=1)]
    print(*lines)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for j, (found, scratch) in zip(chosen, pool.map(_task(), chosen), strict=True):
            (name, *_, budget), counts = JOBS[j], Counts.of(found)
            sizes = counts.bytes / 1e9, scratch / 2**20, 1e3 * counts.seconds
            limits = f"{budget[1]:,}; {budget[2]}; {budget[0]} ms" if budget else ""
            cells = [name, f"{counts.launches:,}", f"{counts.waits:,}", *map(figure, sizes), limits]
            lines.append(table_row(cells))
            print(lines[-1], *costliest(found, options.kernels), sep="\n", flush=True)
            busy = budget and (counts.launches > budget.launches or counts.waits > budget.waits)
            over += [name] * bool(busy or scratch > card.MEMORY_BYTES / 8)
    if options.page:
        PAGE.write_text(
            re.sub(r"(?m)(^\| job \|.*\n)(\|.*\n)+", "\n".join(lines) + "\n", PAGE.read_text())
        )
    sys.exit(f"Over budget: {'; '.join(over)}." if over else 0)


def _task():
    """`measured`, under a name by which another process can import it."""
    from benchmarks.h100.__main__ import measured

    return measured


if __name__ == "__main__":
    main()
