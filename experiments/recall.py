"""Knowing a task that returns, with no cue: the Bayes learner, and a network."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("recall"))
