"""Attention and a fixed state, on tasks that return unannounced."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("recall_by_network"))
