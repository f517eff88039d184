"""Resolving what a user gives as PILOT. Names are looked up here, once; everything above works on the result."""

import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lunar_pilot.baselines.checkpoint import RlCheckpoint
from lunar_pilot.core.controller import Controller
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.interfaces import Policy
from lunar_pilot.core.validation import normalize_name
from lunar_pilot.prompts.template import Template
from lunar_pilot.runtime import registry
from lunar_pilot.runtime.compatibility import check_compatibility
from lunar_pilot.runtime.references import PolicyObject
from lunar_pilot.students.backend import BackendName, Precision
from lunar_pilot.students.checkpoint import Checkpoint
from lunar_pilot.students.pilot import Student
from lunar_pilot.tasks.plant.definition import Plant
from lunar_pilot.tasks.registry import BUILT_IN_TASKS, find_recorded_task, find_task, matches_task_name
from lunar_pilot.tasks.task import Task

type TaskReference = Task | Plant | str | Path | None


@dataclass(frozen=True)
class LoadedPolicy:
    """A policy, with its task and origin."""

    task: Task
    name: str  # as the user gave it, so it may be a local path
    policy: Policy
    checkpoint: registry.AnyCheckpoint | None = None
    is_built_in: bool = False  # whether `name` is one of the task's scripted policies

    def __str__(self) -> str:
        return self.name

    @property
    def student_checkpoint(self) -> Checkpoint | None:
        return self.checkpoint if isinstance(self.checkpoint, Checkpoint) else None

    @property
    def template(self) -> Template | None:
        return self.student_checkpoint.metadata.template if self.student_checkpoint else None

    @property
    def source_paths(self) -> list[Path]:
        return [self.checkpoint.directory] if self.checkpoint else []

    def compute_fingerprint(self) -> str:
        """Identify the policy for resuming. An arbitrary object may have changed, so it never matches twice."""
        if self.student_checkpoint:
            return self.student_checkpoint.compute_input_fingerprint()
        if self.checkpoint:
            return self.checkpoint.fingerprint
        return "" if self.is_built_in else uuid.uuid4().hex


def _as_task(task: Task | Plant | str | Path) -> Task:
    return task if isinstance(task, Task) else find_task(str(task) if isinstance(task, Path) else task)


def resolve_task_and_checkpoint(name: str | Path, task: TaskReference) -> tuple[Task, registry.AnyCheckpoint | None]:
    """Find the policy `name` without loading any weights.

    Args:
        name: A built-in policy's name, a directory or a Hub id.
        task: Default: the first built-in task with a policy of that name, or else the checkpoint's.
    Returns:
        The task, and the checkpoint if the policy has one.
    """
    for candidate in map(_as_task, [task] if task else BUILT_IN_TASKS):
        if registry.is_scripted(candidate, name):
            return candidate, None
        is_plain_name = str(name).strip().replace("-", "").isalnum()
        if task or not is_plain_name or normalize_name(name) in registry.list_bundled_checkpoints(candidate.name):
            break
    else:
        candidate = find_task(BUILT_IN_TASKS[0])
    checkpoint = registry.find_checkpoint(candidate, name)
    return candidate if task else find_recorded_task(checkpoint.metadata.task, None), checkpoint


def _adopt_object(value: Any, name: str, task: TaskReference) -> LoadedPolicy:
    if isinstance(value, LoadedPolicy):
        if task and not matches_task_name(value.task.name, _as_task(task)):
            raise InputError(f"{value.name} was loaded for the task {value.task.name}, not {_as_task(task).name}")
        return value
    policy = value.policy if isinstance(value, Controller) else value
    checkpoint = getattr(policy, "checkpoint", None)
    if isinstance(checkpoint, Checkpoint | RlCheckpoint):
        resolved_task = _as_task(task) if task else find_recorded_task(checkpoint.metadata.task, None)
        check_compatibility(checkpoint, resolved_task)
        return LoadedPolicy(resolved_task, str(checkpoint.directory), policy, checkpoint)
    if not task:
        raise InputError(f"the policy object {name} does not say which task it is for: give `task`")
    resolved_task = _as_task(task)
    if not hasattr(policy, "select_actions"):
        if not resolved_task.teachers.adapt_user_policy:
            raise InputError(
                f"on {resolved_task.name}, a policy object must be a Controller or subclass"
                f" lunar_pilot.core.interfaces.Policy, and {name} does neither"
            )
        policy = resolved_task.teachers.adapt_user_policy(policy)
    return LoadedPolicy(resolved_task, name, policy)


def load_policy(
    pilot: Any,
    task: TaskReference = None,
    *,
    backend: BackendName = "auto",
    device: str = "auto",
    precision: Precision = "fp32",
) -> LoadedPolicy:
    """Turn a name or an object into a policy, and check it against its task.

    Args:
        pilot: A built-in policy's name, a checkpoint's directory or Hub id, a `Controller`, or a `Policy`. On a
            `Plant`, also anything that its `teacher` could be.
        task: Default: the policy's own, if that is built in.
        backend: The library that runs a student.
        device: The device that runs a student.
        precision: The floating-point precision of a pretrained student on torch.
    """
    if not isinstance(pilot, str | Path):
        reference = pilot if isinstance(pilot, PolicyObject) else PolicyObject(pilot)
        return _adopt_object(reference.value, str(reference), task)
    resolved_task, checkpoint = resolve_task_and_checkpoint(pilot, task)
    return load_resolved_policy(pilot, resolved_task, checkpoint, backend=backend, device=device, precision=precision)


def load_resolved_policy(
    name: str | Path,
    task: Task,
    checkpoint: registry.AnyCheckpoint | None,
    *,
    backend: BackendName = "auto",
    device: str = "auto",
    precision: Precision = "fp32",
) -> LoadedPolicy:
    """Like `load_policy`, given the `task` and `checkpoint` that `resolve_task_and_checkpoint` found for `name`."""
    if checkpoint is None:
        scripted_name = normalize_name(name)
        return LoadedPolicy(task, scripted_name, registry.create_scripted_policy(task, scripted_name), is_built_in=True)
    check_compatibility(checkpoint, task)
    if isinstance(checkpoint, RlCheckpoint):
        return LoadedPolicy(task, str(name), registry.create_rl_policy(task, checkpoint), checkpoint)
    return LoadedPolicy(task, str(name), Student(checkpoint, backend, device, precision), checkpoint)


def resolve_student_checkpoint(student: Any, task: Task) -> Checkpoint:
    """Return the checkpoint of `student`, which is a name, a directory, a Hub id, or a loaded student."""
    if isinstance(student, str | Path):
        return registry.find_student_checkpoint(task, student)
    if not (checkpoint := load_policy(student, task).student_checkpoint):
        raise InputError(f"{student} is not a student that was loaded from a checkpoint")
    return checkpoint
