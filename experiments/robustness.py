"""What varying the inputs in training does for a model under shifts."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("robustness"))
