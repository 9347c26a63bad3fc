"""Write the manual's table and chart from logs of `python -m benchmarks --log FILE`."""

import argparse
import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.records import COLUMNS, Record, family_of, figure, heading, read, table_row

PAGE = Path(__file__).resolve().parents[1] / "docs" / "benchmarks.md"


def by_contest(records: list[Record]) -> list[list[Record]]:
    """The cases of each job and peer: first the standard one, or a family's worst feature."""
    contests: dict[tuple[str, str], list[Record]] = {}
    for record in records:
        contests.setdefault((family_of(record.job), record.peer), []).append(record)
    return [sorted(cases, key=lambda x: (x.is_variant, x.ratio)) for cases in contests.values()]


def table(contests: list[list[Record]], oldest: list[Record]) -> str:
    old_ratios = {record[:3]: figure(record.ratio) for record in oldest}
    lines = [heading([*COLUMNS, "oldest JAX", "other cases"])]
    for main, *others in contests:
        ratios = sorted(case.ratio for case in others)
        span = " to ".join(dict.fromkeys(map(figure, ratios[:1] + ratios[-1:])))
        lines.append(table_row([*main.cells(), old_ratios.get(main[:3], ""), span]))
        for case in (case for case in others if case.ratio < 1):
            name = "↳ lost" if case.job == main.job else f"↳ lost: {case.job}"
            lines.append(table_row([name, *case.cells()[1:-1], "", "", ""]))
    return "\n".join(lines)


def chart(contests: list[list[Record]]) -> Figure:
    picture = Figure((9, 1 + 0.24 * len(contests)), layout="constrained")
    axes = picture.subplots()
    mains, places = [cases[0] for cases in contests], range(len(contests))
    others = [(case.ratio, place) for place in places for case in contests[place][1:]]
    axes.axvline(1, color="black", linewidth=0.8)
    axes.plot([x for x, _ in others], [y for _, y in others], ".", color="0.6", label="other cases")
    axes.plot([x.target for x in mains], places, "|", color="C3", ms=11, mew=2, label="target")
    axes.plot([x.ratio for x in mains], places, "o", color="C0", label="the table's case")
    axes.set_yticks(places, [f"{family_of(x.job)} / {x.peer}" for x in mains], fontsize=8)
    axes.set(xscale="log", xlabel="the peer's time over regrax's", ylim=(len(mains), -1))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(color="0.92")
    picture.legend(loc="outside upper right", ncols=3, frameon=False)
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.page", description=__doc__)
    parser.add_argument("newest", type=Path, help="a log from the newest JAX, with --variants")
    parser.add_argument("oldest", type=Path, help="a log from the oldest JAX")
    options = parser.parse_args()
    contests = by_contest(read(options.newest))
    rows = table(contests, read(options.oldest)) + "\n"
    PAGE.write_text(re.sub(r"(?m)^\| job \| size .*\n(\|.*\n)+", lambda _: rows, PAGE.read_text()))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "regrax"}):
        chart(contests).savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})


if __name__ == "__main__":
    main()
