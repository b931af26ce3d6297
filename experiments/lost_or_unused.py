"""After later tasks, is the first one gone from a network, or only unused?"""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("lost_or_unused"))
