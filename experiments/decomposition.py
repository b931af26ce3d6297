"""The parts of the error, and where the transfer changes sign."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("decomposition"))
