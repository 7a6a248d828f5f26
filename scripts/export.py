"""The same as `jaxkv export`."""

import sys

from jaxkv.cli import main

sys.argv.insert(1, "export")
main()
