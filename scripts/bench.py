"""The same as `jaxkv bench`."""

import sys

from jaxkv.cli import main

sys.argv.insert(1, "bench")
main()
