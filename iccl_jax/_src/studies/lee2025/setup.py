"""The setting of the pretraining studies.

Lee (2025) gives none, and this one shows both effects.
"""

from typing import Any

import numpy as np

DIMS = 5
EXAMPLES = 20
MEAN_NORM = 2.0
TASK_STD = 0.6
MEAN = np.full(DIMS, MEAN_NORM / DIMS**0.5, np.float32)
PRIOR: dict[str, Any] = {"mean": MEAN, "task_std": TASK_STD}
SETTING = (
    f"d = {DIMS}, n = {EXAMPLES}, |mu| = {MEAN_NORM:g} and sigma = {TASK_STD:g}, which are our "
    "choice"
)
