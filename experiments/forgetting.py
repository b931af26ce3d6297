"""Figure 5 of Li et al. (2026): forgetting against M and the angle."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("forgetting"))
