"""`python -m tensorspecs` is the `tensorspecs` command."""

import sys

from tensorspecs.cli import main

if __name__ == "__main__":
    sys.exit(main())
