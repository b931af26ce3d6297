"""How much a network can remember: the final error of cued tasks, by their age."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("memory"))
