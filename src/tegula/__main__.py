"""`python -m tegula`."""

import sys

from tegula.cli import main

sys.exit(main())
