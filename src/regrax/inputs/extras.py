"""Optional dependencies, imported on first use."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, which comes with regrax's {extra!r} extra. From a checkout "
            f'of regrax, run: pip install ".[{extra}]"',
            name=error.name,
        ) from None
