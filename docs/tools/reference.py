"""Writes the API reference as plain Markdown, from the docstrings, so that it can be read in the
checkout.
"""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import griffe

import iccl_jax as iccl

JOBS = {
    "Describe tasks": """
        linear_tasks task_weights input_subspaces prior_tasks relu_tasks family_tasks
        LinearFamily SparseFamily ReluFamily TreeFamily class_tasks data_tasks split_classes
        permuted_features fit_tasks moment_tasks with_cues task_cues Tasks Loss""",
    "Lay out a prompt": "sequence_layout schedule_layout sample_prompts Layout Prompts Role",
    "Predict errors exactly": """
        one_layer OneLayer generalization final_error forgetting transfer delta_layer
        DeltaLayer pooled_least_squares PooledLeastSquares risk regularized_covariance
        unmasked_error stationary_train_lengths sample_errors final_error_floor
        best_token_weights Risk RiskDifference Forgetting ForgettingSources MeanFinalError""",
    "Predict a trained model's errors": """
        surrogate Surrogate save_surrogate load_surrogate calibrate Kernel save_kernel
        load_kernel""",
    "Choose a learner": """
        load_model TrainedModel external_learner linear_attention least_squares ridge
        cued_ridge lasso averaging gradient_descent nearest_neighbors delta_rule
        recursive_least_squares change_point logistic_regression recall_filter RecallFilter
        discrete_bayes nearest_mean neighbor_votes ignoring_cues""",
    "Measure learners": """
        continual_table ContinualTable evaluate Evaluation errors_by_position evaluate_grid
        cue_controls forgetting_curve oracle_errors rank_learners savings influence resemblance
        strengths prompt_errors PromptErrors draw""",
    "Look inside a model": "look_inside decodability",
    "Train": "train train_seeds train_grid task_pool TrainSettings Recording",
    "Plan and sweep": "best_order Plan best_split best_values leave_one_out sweep SweepSettings",
    "Test a language model's prompt": """
        evaluate_llm preview_llm LLMSettings LLMResult TaskVerdict best_prompt preview_prompt
        PromptSettings PromptResult LLMRuntime""",
    "Extend": "Learner ProbingLearner Predictor Estimate Scope pytree",
    "Handle errors and warnings": "InputError DataWarning NonFiniteWarning CalibrationWarning",
    "Run the paper's layers literally": "layers",
    "Follow pretraining": "two_parameter pretraining",
}
_OPENING = """# API reference

<!-- `make manual` writes this page from the docstrings. -->

What does each public name do? Use `import iccl_jax as iccl`. Whatever starts with an underscore is
private, and `iccl COMMAND --help` lists a command's flags. The [theory](theory.md) explains the
symbols."""
_ALIASES = {
    "Learner": (
        "Any causal function `(xs, ys) -> predictions`: prediction i sees `xs[:, :i + 1]` and "
        "`ys[:, :i]`."
    )
}


def _members(names: str) -> Iterator[tuple[str, Any]]:
    for name in names.split():
        if inspect.ismodule(thing := getattr(iccl, name)):
            yield from ((f"{name}.{member}", getattr(thing, member)) for member in thing.__all__)
        else:
            yield name, thing


def _call(name: str, function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    plain = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    return re.sub(r"<class 'jax\.numpy\.(\w+)'>", r"jnp.\1", f"{name}{inspect.Signature(plain)}")


def _prose(text: str) -> str:
    """A paragraph that ends no sentence is a formula, which is shown as it is written."""
    paragraphs = (textwrap.dedent(one) for one in text.split("\n\n"))
    return "\n\n".join(
        one if one.endswith((".", ":")) else f"```text\n{one}\n```" for one in paragraphs
    )


def _explanation(docstring: str) -> Iterator[str]:
    for section in griffe.Docstring(docstring).parse("google", warnings=False):
        if isinstance(section, griffe.DocstringSectionText):
            yield _prose(section.value)
        elif isinstance(section, griffe.DocstringSectionExamples):
            yield from (f"```pycon\n{text}\n```" for _, text in section.value)
        elif isinstance(section, griffe.DocstringSectionReturns):
            yield "Returns: " + " ".join(" ".join(one.description.split()) for one in section.value)
        elif isinstance(section, griffe.DocstringSectionAdmonition):
            yield f"{section.title}: {section.value.description}"
        else:
            yield "\n".join(
                f"- `{one.name}`: " + one.description.replace("\n", "\n    ")
                for one in section.value
            )


def _class_members(kind: type) -> Iterator[str]:
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if "help" in field.metadata:
            default = "" if field.default is dataclasses.MISSING else f"={field.default!r}"
            yield f"- `{field.name}{default}`: {field.metadata['help']}"
    for name, member in vars(kind).items():
        if (
            not name.startswith("_")
            and (inspect.isfunction(member) or isinstance(member, property))
            and member.__doc__
        ):
            title = _call(name, member) if inspect.isfunction(member) else name
            yield f"- `.{title}`: {' '.join(member.__doc__.split())}"


def _entry(name: str, thing: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if name in _ALIASES:
        yield _ALIASES[name]
        return
    if not inspect.isclass(thing):
        yield f"```text\n{textwrap.fill(_call(name, thing), 100, subsequent_indent='    ')}\n```"
    yield from _explanation(inspect.cleandoc(thing.__doc__))
    if inspect.isclass(thing) and (members := list(_class_members(thing))):
        yield "\n".join(members)


def _link(title: str) -> str:
    anchor = "".join(
        letter for letter in title.lower().replace(" ", "-") if letter.isalnum() or letter in "-_"
    )
    return f"[{title}](#{anchor})"


def page() -> str:
    parts = [_OPENING, "\n".join(f"- {_link(job)}" for job in JOBS)]
    for job, names in JOBS.items():
        parts += [f"## {job}", *(part for member in _members(names) for part in _entry(*member))]
    return "\n\n".join(parts) + "\n"
