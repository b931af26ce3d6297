"""The frontier between adapting and remembering, by exact theory, with the trained networks placed
on it.
"""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("frontier"))
