"""The tiny GPT-2 against the standard one."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("model_size"))
