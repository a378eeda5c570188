"""`python -m fuseline`."""

import sys

from fuseline.command.main import main

if __name__ == "__main__":
    sys.exit(main())
