"""The errors that are predicted and measured: each one's name, and how a figure labels it."""

AXIS_LABELS = {
    "generalization": "generalization (MSE)",
    "final_error": "final error (MSE)",
    "forgetting": "forgetting (mean squared change)",
    "error_increase": "error increase (MSE)",
    "error_alone": "error alone (MSE)",
    "transfer": "transfer (MSE)",
}
METRICS = tuple(AXIS_LABELS)
# Those that one pass over a prompt gives. The other two need each task alone as well.
IN_SEQUENCE = METRICS[:4]
# The errors against the true label, which every predictor has.
LABEL_ERRORS = METRICS[:2]
# For classes, the share of right answers at those two queries.
ACCURACIES = ("accuracy", "final_accuracy")
# What a sweep stores and a plan can minimise, in the order of the stored files.
OBJECTIVES = ("generalization", "forgetting", "final_error")


def in_words(metric: str) -> str:
    return metric.replace("_", " ")
