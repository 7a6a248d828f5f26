"""The same as `jaxkv train`."""

import sys

from jaxkv.cli import main

sys.argv.insert(1, "train")
main()
