"""The columns of a table, computed from each class's IoU after each step.

Every function takes `steps`, the class names that each step adds, and `get_ious`, which maps a step's index to the
IoU of each class after it. `get_ious` scores a model, so it is called only for the steps that a measure needs.
The EHNet paper calls a step a session, and counts sessions from 0.
"""

from collections.abc import Callable, Mapping, Sequence

from mir_jax.metrics import compute_mean, compute_mean_ious

Steps = Sequence[Sequence[str]]
IouGetter = Callable[[int], Mapping[str, float | None]]
Measures = dict[str, float | None]  # by column name
MeasureFunction = Callable[[Steps, IouGetter], Measures]


def measure_mean_ious(steps: Steps, get_ious: IouGetter, step_index: int = -1) -> Measures:
    """Return the mIoU after `step_index` of the earlier steps' classes (Old), its own (New), and both (All)."""
    old_names = [name for names in steps[:step_index] for name in names]
    means = compute_mean_ious(get_ious(step_index), old_names, steps[step_index])
    return {"Old": means["old"], "New": means["new"], "All": means["all"]}


def measure_class_ious(steps: Steps, get_ious: IouGetter) -> Measures:
    """Return each class's IoU after the last step, followed by Old, New and All."""
    return {f"{name} IoU": iou for name, iou in get_ious(-1).items()} | measure_mean_ious(steps, get_ious)


def measure_session(steps: Steps, get_ious: IouGetter, step_index: int = -1) -> Measures:
    """Return the EHNet paper's Base and New after `step_index`. Base covers all earlier sessions."""
    means = measure_mean_ious(steps, get_ious, step_index)
    return {"Base": means["Old"], "New": means["New"]}


def measure_each_session(steps: Steps, get_ious: IouGetter) -> Measures:
    """Return Base and New after every session. Session 0 has no Base."""
    measures = {
        f"{name} {step_index}": value
        for step_index in range(len(steps))
        for name, value in measure_session(steps, get_ious, step_index).items()
    }
    del measures["Base 0"]
    return measures


def measure_session_means(steps: Steps, get_ious: IouGetter) -> Measures:
    """Average Base and New over the sessions from 1. The paper's mean of New also includes session 0."""
    sessions = [measure_session(steps, get_ious, step_index) for step_index in range(1, len(steps))]
    return {name: compute_mean(session[name] for session in sessions) for name in ("Base", "New")}
