"""The `regrax` command."""

import os
import sys
from collections.abc import Sequence

from regrax.cli.arguments import parse_arguments
from regrax.inputs.extras import require
from regrax.report.tables import table


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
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


def command() -> None:
    sys.exit(main())


def _fail(message: str) -> int:
    (line,) = table([message], []).header
    print(f"regrax: error: {line}", file=sys.stderr)
    return 2
