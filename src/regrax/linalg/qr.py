"""Modified Gram-Schmidt, whose triangle is backward stable and needs no call to LAPACK."""

from regrax.backend.arrays import Array, barrier, namespace, split_length, where
from regrax.backend.control import scan


def triangle_of(columns: Array) -> Array:
    """R of the QR factorisation, for columns that lie along the last axis."""
    position = namespace(columns).arange(len(columns))

    def step(rest: Array, j: Array) -> tuple[Array, Array]:
        direction, length = split_length(rest[j])
        # XLA would divide again for every entry of the rest.
        direction = barrier(direction)
        shares = where(position > j, (rest * direction).sum(axis=1), 0)
        return rest - shares[:, None] * direction, where(position == j, length, shares)

    return scan(step, columns, position)[1]
