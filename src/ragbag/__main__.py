"""`python -m ragbag` is the `ragbag` command."""

from ragbag.cli import main

if __name__ == "__main__":
    main()
