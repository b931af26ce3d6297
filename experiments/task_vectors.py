"""Section 5.2 of Li et al. (2026): are a language model's tasks nearly orthogonal inside it?"""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("task_vectors"))
