"""Prior forgetting and in-context overfitting (Lee 2025) in three models."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("prior_forgetting"))
