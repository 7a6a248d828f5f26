"""The same as `jaxkv size`."""

import sys

from jaxkv.cli import main

sys.argv.insert(1, "size")
main()
