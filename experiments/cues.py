"""A model that is told which task it is asked about both adapts and remembers."""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("cues"))
