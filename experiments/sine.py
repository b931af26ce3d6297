"""The sine benchmark of Lee, Son and Kim (2023)."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("sine"))
