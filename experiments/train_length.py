"""The effect of N, the length of the pretraining prompts."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("train_length"))
