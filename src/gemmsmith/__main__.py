"""Makes `python -m gemmsmith` the same as the `gemmsmith` command."""

import sys

from gemmsmith._cli import main

if __name__ == "__main__":
    sys.exit(main())
