"""Which classical learner a GPT-2 resembles, over its training."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("resemblance"))
