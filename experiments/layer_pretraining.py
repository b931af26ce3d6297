"""Theorem A.2 of Li et al. (2026): from pretraining to forgetting."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("layer_pretraining"))
