"""The same as `jaxkv eval`."""

import sys

from jaxkv.cli import main

sys.argv.insert(1, "eval")
main()
