#!/usr/bin/env python
"""The same as `softer-iou predict`."""

import sys

from softer_iou.cli import main

if __name__ == "__main__":
    sys.exit(main(["predict", *sys.argv[1:]]))
