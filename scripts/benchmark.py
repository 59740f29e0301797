#!/usr/bin/env python3
"""The same as `bitlinear bench`."""

import sys

from bitlinear.cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", *sys.argv[1:]]))
