#!/usr/bin/env python3
"""The same as `bitlinear compare`."""

import sys

from bitlinear.cli import main

if __name__ == "__main__":
    sys.exit(main(["compare", *sys.argv[1:]]))
