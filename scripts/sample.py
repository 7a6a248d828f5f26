"""The same as `jaxkv sample`."""

import sys

from jaxkv.cli import main

sys.argv.insert(1, "sample")
main()
