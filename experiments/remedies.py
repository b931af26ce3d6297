"""Every learner, ranked by generalization and final error beside the limits."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("remedies"))
