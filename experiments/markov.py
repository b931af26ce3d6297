"""Markov chains in context, alone and one after another."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("markov"))
