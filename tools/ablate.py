#!/usr/bin/env python
"""Compare and tune post-processors: the same as `softer-iou ablate`."""

import sys

from softer_iou.cli import main

if __name__ == "__main__":
    sys.exit(main(["ablate", *sys.argv[1:]]))
