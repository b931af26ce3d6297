"""Whether what Li et al. (2026) find for GPT-2 holds for Llama, Mamba-2 and gated DeltaNet."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("networks"))
