"""One measurement, and how it is written in a Markdown table."""

import json
from pathlib import Path
from typing import NamedTuple

COLUMNS = ["job", "size", "peer", "peer, ms", "regrax, ms", "first call, s", "ratio", "target"]


class Record(NamedTuple):
    """Times are in seconds."""

    job: str
    size: str
    peer: str
    theirs: float
    ours: float
    first: float
    target: float
    is_variant: bool

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    def cells(self) -> list[str]:
        goal = f"{self.target:.2g}{'' if self.ratio >= self.target else ', missed'}"
        goal = goal if self.target else "none"
        times = [figure(1000 * self.theirs), figure(1000 * self.ours), f"{self.first:.1f}"]
        return [self.job, self.size, self.peer, *times, figure(self.ratio), goal]


def family_of(job: str) -> str:
    """Jobs named "family: feature" are reported together."""
    return job.partition(":")[0]


def read(log: Path) -> list[Record]:
    """The latest record of each case. A peer named "library, route" counts by its best route."""
    records = (Record(**json.loads(line)) for line in log.read_text().splitlines())
    best: dict[tuple, Record] = {}
    for latest in {(*record[:3], record.is_variant): record for record in records}.values():
        record = latest._replace(peer=latest.peer.partition(",")[0])
        case = (*record[:3], record.is_variant)
        best[case] = min(best.get(case, record), record, key=lambda x: x.ratio)
    return list(best.values())


def figure(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 3 else 2 if value >= 0.1 else 3}f}"


def table_row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def heading(columns: list[str], texts: int = 3) -> str:
    return f"{table_row(columns)}\n|{'-|' * texts}{'-:|' * (len(columns) - texts)}"
