"""The training loop that all networks share."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from torch.nn.utils import parameters_to_vector
from torch.optim.adam import adam

from lvdask.core.errors import InputError, OverwriteError
from lvdask.parallel.scheduling import create_progress_bar
from lvdask.storage import format
from lvdask.storage.atomic import PathLike, find_latest_complete

_MAX_DECAY_COUNT = 3
_DECAY_FACTOR = 0.3
_DECAY_MILESTONES = (0.7, 0.85, 0.95)
"""Fractions of ``max_steps`` by which the learning rate has decayed once, twice and three times."""
_ADAM_OPTIONS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "weight_decay": 0}
_ADAM_OPTIONS |= {"fused": True, "amsgrad": False, "maximize": False}


class TrainingCheckpoint(NamedTuple):
    """The path of a training checkpoint, and a hash of the training data and settings."""

    path: PathLike
    key: str

    def read(self) -> xr.Dataset | None:
        """Return the saved state, or None; raise if `path` holds anything without this `key`."""
        directory = find_latest_complete(format.check_replaceable(self.path))
        if format.read_header(directory) is None:
            return None
        state = format.read_result(self.path)[2]
        if state.attrs.get("training") != self.key:
            reason = (
                "has other data or settings" if "training" in state.attrs else "is no checkpoint"
            )
            raise OverwriteError(f"{self.path} {reason}: delete it, or change checkpoint")
        return state.compute(scheduler="synchronous")


def minimize_loss(
    parameters: Iterable[torch.Tensor],
    loss: Callable[[int], torch.Tensor],
    *,
    learning_rate: float,
    max_steps: int,
    validate: Callable[[], torch.Tensor | float] | None = None,
    check_every: int = 100,
    tolerance: float = 0.01,
    label: str = "training",
    schedule: Callable[[int], float] = lambda step: 1.0,
    checkpoint: TrainingCheckpoint | None = None,
) -> list[float]:
    """Minimise ``loss(step)`` with Adam, and return the score of every `check_every`-th step.

    `validate` returns a held-out loss, and enables early stopping. The learning rate then decays
    whenever the relative improvement of the best score is below `tolerance`, and at the latest at
    `_DECAY_MILESTONES`. Training ends after more than `_MAX_DECAY_COUNT` decays, and restores the
    best parameters. Without `validate`, all `max_steps` run. ``schedule(step)`` multiplies the
    learning rate of each step.

    With `checkpoint`, the state is saved with each score, and a later call resumes from it. The
    result equals that of an uninterrupted run if ``loss(step)`` does not depend on earlier calls.
    """
    parameters = list(parameters)
    # The state of the functional Adam: `torch.optim.Adam` imports torch._dynamo, which takes 1.4 s.
    first_moments, second_moments = ([torch.zeros_like(p) for p in parameters] for _ in range(2))
    step_counts = [p.new_zeros((), dtype=torch.float32) for p in parameters]
    best_parameters = [] if validate is None else [p.detach().clone() for p in parameters]
    # This order is the stored layout of a checkpoint.
    tensors = [*parameters, *first_moments, *second_moments, *step_counts, *best_parameters]
    scores: list[float] = []
    start, best_score, decay_count = 0, math.inf, 0
    if checkpoint is not None and (state := checkpoint.read()) is not None:
        unflatten_tensors(state["tensors"].values, tensors)
        start, decay_count = int(state["step"]), int(state["slowdowns"])
        scores = state["score"].values.tolist()
        best_score = min(scores)
    with create_progress_bar(label, max_steps) as bar, torch.enable_grad():
        bar.update(start)
        for step in range(start, max_steps):
            if decay_count > _MAX_DECAY_COUNT:
                bar.total = bar.n
                break
            for parameter in parameters:
                parameter.grad = None
            value = loss(step)
            value.backward()
            rate = learning_rate * _DECAY_FACTOR**decay_count * schedule(step)
            _apply_adam_step(parameters, first_moments, second_moments, step_counts, rate)
            bar.update()
            if (step + 1) % check_every and step + 1 < max_steps:
                continue
            with torch.no_grad():
                scores.append(float(value if validate is None else validate()))
            if not math.isfinite(scores[-1]):
                raise InputError(f"{label} failed: the loss is {scores[-1]} at step {step + 1}")
            bar.set_postfix_str(f"loss {scores[-1]:.3g}", refresh=False)
            if validate is not None:
                has_stalled = scores[-1] > best_score - tolerance * abs(best_score)
                if scores[-1] < best_score:
                    best_score = scores[-1]
                    _copy_tensors(parameters, best_parameters)
                scheduled_count = sum(
                    step + 1 >= max_steps * fraction for fraction in _DECAY_MILESTONES
                )
                decay_count = max(decay_count + has_stalled, scheduled_count)
            if checkpoint is not None:
                state = xr.Dataset({"tensors": ("value", flatten_tensors(tensors))})
                state = state.assign(step=step + 1, slowdowns=decay_count, score=("check", scores))
                format.save(state.assign_attrs(training=checkpoint.key), checkpoint.path)
    if validate is not None:
        _copy_tensors(best_parameters, parameters)
    return scores


@contextlib.contextmanager
def limit_torch_threads(max_thread_count: int) -> Iterator[None]:
    """Limit torch's intra-op threads, whose overhead dominates for small matrices."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(min(max_thread_count, previous_count))
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def flatten_tensors(tensors: Iterable[torch.Tensor]) -> np.ndarray:
    """Return the concatenated values of `tensors` as a 1-D NumPy array."""
    return parameters_to_vector(tensor.detach().contiguous() for tensor in tensors).cpu().numpy()


def unflatten_tensors(values: np.ndarray, tensors: list[torch.Tensor]) -> None:
    """Copy the output of `flatten_tensors` back into `tensors`."""
    _copy_tensors(torch.tensor(values).split([tensor.numel() for tensor in tensors]), tensors)


@torch.no_grad()
def _copy_tensors(sources: Iterable[torch.Tensor], targets: list[torch.Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source.reshape(target.shape))


@torch.no_grad()
def _apply_adam_step(
    parameters: list[torch.Tensor],
    first_moments: list[torch.Tensor],
    second_moments: list[torch.Tensor],
    step_counts: list[torch.Tensor],
    rate: float,
) -> None:
    """Update the parameters that have a gradient."""
    indices = [k for k, parameter in enumerate(parameters) if parameter.grad is not None]
    parameters, first_moments, second_moments, step_counts = (
        [tensors[k] for k in indices]
        for tensors in (parameters, first_moments, second_moments, step_counts)
    )
    gradients = [p.grad for p in parameters if p.grad is not None]
    adam(
        parameters,
        gradients,
        first_moments,
        second_moments,
        [],
        step_counts,
        lr=rate,
        **_ADAM_OPTIONS,
    )
