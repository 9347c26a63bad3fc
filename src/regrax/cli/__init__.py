"""The `regrax` command."""

import gc
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from regrax.cli.arguments import parse_arguments
from regrax.inputs.extras import require
from regrax.report.tables import one_line


def command() -> NoReturn:
    """The program, in a process of its own."""
    # Imports and tracing make many objects and little garbage.
    gc.freeze()
    gc.set_threshold(100_000)
    status = main()
    # Python need not search for garbage on its way out.
    gc.freeze()
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line inside another program, and return its exit status."""
    try:
        options = parse_arguments(argv)
        for module in ("polars", "narwhals", "charset_normalizer"):
            require(module, "cli")
        from regrax.cli.fit import run

        run(options)
    except BrokenPipeError:
        # Python would complain again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except (ValueError, TypeError, ImportError, MemoryError) as error:
        return _fail(str(error) or type(error).__name__)
    return 0


def _fail(message: str) -> int:
    print(f"regrax: error: {one_line(message)}", file=sys.stderr)
    return 2
