"""`python -m oarlock` is the `oarlock` command."""

import sys

from oarlock.cli.main import main

sys.exit(main())
