"""Task sequences in the layout of Li et al. (2026), which shows a model labels that are false."""

from iccl_jax._src.commands.evaluation_page.part import Part
from iccl_jax._src.commands.evaluation_page.sequences import sequence_errors, sequence_exhibit

_EXHIBIT = sequence_exhibit(
    "sequences_zero",
    "Task sequences, with past queries labelled 0",
    "This is the layout of Li et al. (2026), and a trained model reads each 0 as data. For linear "
    "tasks the black line is their one-layer theory.",
)
PART = Part(
    60,
    _EXHIBIT,
    lambda testbed: sequence_errors(testbed, {}, "zero"),
    applies=lambda testbed: testbed.has_family and not testbed.classes,
    is_usual=lambda _: False,
)
