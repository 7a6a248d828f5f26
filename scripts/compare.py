"""The same as `jaxkv compare`."""

import sys

from jaxkv.cli import main

sys.argv.insert(1, "compare")
main()
