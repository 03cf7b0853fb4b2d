#!/usr/bin/env python
"""The same as `softer-iou train`."""

import sys

from softer_iou.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
