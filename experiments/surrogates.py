"""How well a surrogate predicts each shipped model at any length, and what a plan made
by it gains.
"""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("surrogates"))
