"""`python -m launch` is the `pipe` command."""

import sys

from launch.cli.main import main

sys.exit(main())
