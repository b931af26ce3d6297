"""Remark A.3 of Li et al. (2026), over a grid of models."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("training_effects"))
