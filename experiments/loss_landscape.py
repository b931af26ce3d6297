"""The two-parameter flow over both losses, and how deep the test loss's U is."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("loss_landscape"))
