#!/usr/bin/env python3
"""The same as `bitlinear pack`."""

import sys

from bitlinear.cli import main

if __name__ == "__main__":
    sys.exit(main(["pack", *sys.argv[1:]]))
