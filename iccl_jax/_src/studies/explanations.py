"""Why a claim can fail.

The page shows a sentence only where a run's own numbers have failed that claim.
"""

_FLAT_MASK = (
    "The mask gives every earlier point the same weight, so for the layer no point is older than "
    "another."
)
_TABLE_3 = (
    "The paper's jump appears when a model is given prompts longer than it was trained on. These "
    "are not."
)
_OTHER_ALGORITHM = (
    "The formula is exact for its own simple learner, and a trained network computes something "
    "else."
)
_ADAPTS = "A learner that follows only the latest task keeps nothing of the earlier ones."
_SHORT_OF_EVERY_M = (
    "The claim is about every M, and at one end of the grid the effect is too small or reversed."
)

EXPLANATIONS = {
    "error_peak": (
        "A peak comes from fitting about d points exactly, as least squares does. One layer only "
        "averages."
    ),
    "theory_predicts_error": (
        "The theorem is about one linear attention layer. Other learners compute other things."
    ),
    "attention_decays_with_distance": _FLAT_MASK,
    "similar_tasks_amplify_forgetting": (
        "Similar later tasks pull the prediction to where it already is."
    ),
    "sparse_error_jumps": _TABLE_3,
    "relu_error_jumps": _TABLE_3,
    "llm_forgets_to_chance": (
        "The heading before the query says which task is asked, and the model uses it."
    ),
    "bad_demonstrations_serve_late": (
        "Late in training a model leans on its demonstrations, so bad ones mislead it."
    ),
    "prior_forgetting_worsens_forgetting": _SHORT_OF_EVERY_M,
    "early_stopping_lowers_generalization": _SHORT_OF_EVERY_M,
    "reminders_bring_back_a_task": _ADAPTS,
    "spacing_helps": _FLAT_MASK,
    "spacing_helps_on_average": (
        f"{_FLAT_MASK} A learner with a short memory mixes the short blocks up."
    ),
    "one_layer_predicts_model": _OTHER_ALGORITHM,
    "one_layer_fitted_predicts_model": _OTHER_ALGORITHM,
    "pooled_least_squares_predicts_model": _OTHER_ALGORITHM,
    "delta_layer_predicts_model": _OTHER_ALGORITHM,
    "passes_through_one_layer": (
        "No checkpoint's predictions come near enough to the layer's to count as a fit."
    ),
    "cues_beat_the_floor": (
        "Cues remove the layer's interference, but its mask still divides by all points."
    ),
    "deltanet_follows_its_theory": (
        "The trained layer sets its rate and decay at each token. The theory fixes both."
    ),
}
