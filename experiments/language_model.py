"""Table 2 of Li et al. (2026): a language model on SST-2 and AG News."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("language_model"))
