"""`python -m regrax`."""

from regrax.cli import command

if __name__ == "__main__":
    command()
