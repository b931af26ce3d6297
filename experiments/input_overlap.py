"""Forgetting over the overlap of two tasks' inputs, and the angle between their weights."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("input_overlap"))
