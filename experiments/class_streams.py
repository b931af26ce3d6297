"""Split classes and permuted features on handwritten digits, for a model that has seen only
Gaussian mixtures.
"""

import sys

from iccl_jax._src.commands.main import study_main

if __name__ == "__main__":
    sys.exit(study_main("class_streams"))
