#!/usr/bin/env python
"""The `batchwright` command."""

import gc
import os
import sys


def main() -> None:
    os.environ["DJANGO_SETTINGS_MODULE"] = "controlplane.settings"
    gc.disable()  # Until the imports are done: they leave no garbage, and it takes a fifth of them.
    from controlplane.management.entry import run

    run(sys.argv[1:])


if __name__ == "__main__":
    main()
