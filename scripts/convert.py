"""The same as `jaxkv convert`."""

import sys

from jaxkv.cli import main

sys.argv.insert(1, "convert")
main()
