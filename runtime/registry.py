"""Checkpoints, built-in policies, teachers and shields, by name."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lunar_pilot.baselines.checkpoint import ALGORITHMS, RlCheckpoint, open_rl_checkpoint
from lunar_pilot.core.actions import ActionCodec, ContinuousCodec
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.interfaces import Policy, Shield
from lunar_pilot.core.progress import log_info
from lunar_pilot.core.validation import lookup_by_name, normalize_name, translate_validation_errors
from lunar_pilot.data.checkpoints import METADATA_FILE, resolve_checkpoint_directory
from lunar_pilot.data.files import read_json
from lunar_pilot.data.hub import is_hub_id
from lunar_pilot.runtime.compatibility import check_compatibility
from lunar_pilot.shield.recover import BackupPolicy, RecoverShield, WorstAcceptedPolicy
from lunar_pilot.shield.rules import CostShield, DisagreeShield, NoShield
from lunar_pilot.students.checkpoint import Checkpoint, open_checkpoint
from lunar_pilot.tasks.task import Task
from lunar_pilot.tasks.teacher_options import TeacherOptions
from lunar_pilot.teachers.simple import ConstantPolicy, RandomPolicy, RepeatPolicy

BUNDLED_DIRECTORY = Path(__file__).parent / "bundled"
BASELINE_POLICIES = ("random", "repeat", "worst")
SHIELD_NAMES = ("off", "disagree", "cost", "recover")
CONSTANT_PREFIX = "constant:"
AnyCheckpoint = Checkpoint | RlCheckpoint


def list_bundled_checkpoints(task_name: str) -> dict[str, Path]:
    """Return the directory of each checkpoint that is installed for `task_name`, by name."""
    return {path.name: path for path in sorted(BUNDLED_DIRECTORY.glob("*/*")) if path.parent.name == task_name}


def _is_location(name: str | Path) -> bool:
    return Path(name).exists() or is_hub_id(str(name)) or len(Path(name).parts) > 1


def open_any_checkpoint(location: str | Path) -> AnyCheckpoint:
    """Open the student or RL policy in a directory, in a run's `checkpoint/`, or at a Hub id."""
    directory = resolve_checkpoint_directory(location)
    metadata = read_json(directory / METADATA_FILE) if (directory / METADATA_FILE).is_file() else None
    is_rl_policy = isinstance(metadata, dict) and metadata.get("kind") in ALGORITHMS
    return open_rl_checkpoint(directory) if is_rl_policy else open_checkpoint(directory)


def find_checkpoint(task: Task, name: str | Path) -> AnyCheckpoint:
    """Open a bundled checkpoint of `task`, a directory or a Hub id. `nano` is bundled, and `./nano` a directory."""
    bundled = list_bundled_checkpoints(task.name)
    if isinstance(name, str) and normalize_name(name) in bundled:
        return open_any_checkpoint(bundled[normalize_name(name)])
    if not _is_location(name):
        choices = ", ".join((*bundled, *task.teachers.names, *BASELINE_POLICIES, "constant:K"))
        raise InputError(f"unknown pilot {str(name)!r}: give a checkpoint's directory or Hub id, or one of {choices}")
    return open_any_checkpoint(name)


def find_student_checkpoint(task: Task, name: str | Path) -> Checkpoint:
    """Like `find_checkpoint`, but raise InputError for an RL policy."""
    if not isinstance(checkpoint := find_checkpoint(task, name), Checkpoint):
        raise InputError(f"{name} is an RL policy, and this needs a text model")
    return checkpoint


def resolve_teacher_options(
    task: Task, options: TeacherOptions, inherited: Mapping[str, Any] | None = None
) -> TeacherOptions:
    """Complete and check the teacher's options.

    Args:
        task: Supplies the default teacher.
        options: What the user gave.
        inherited: The teacher of a dataset or checkpoint, which applies unless `options` names another.
    Returns:
        Options whose `teacher` is None only if the task has no teacher.
    """
    option_names = (field.name for field in dataclasses.fields(TeacherOptions))
    explicit = {name: value for name in option_names if (value := getattr(options, name)) is not None}
    bundled_rl_policies = (name for name in list_bundled_checkpoints(task.name) if name in ALGORITHMS)
    choices = dict.fromkeys((*task.teachers.names, *bundled_rl_policies))
    default_name = next(iter(task.teachers.names), None)
    if normalize_name(options.teacher) in choices:
        explicit["teacher"] = normalize_name(options.teacher)

    defaults = dict(inherited or {})
    inherited_name = defaults.get("teacher")
    if inherited_name and not options.teacher and inherited_name not in choices and not is_hub_id(inherited_name):
        log_info(f"The labels came from {inherited_name}, which isn't here, so the teacher is {default_name}.")
        inherited_name = None
    if not inherited_name or explicit.get("teacher", inherited_name) != inherited_name:
        defaults = {"teacher": default_name}
    with translate_validation_errors("the checkpoint's teacher"):
        resolved = TeacherOptions(**(defaults | explicit))

    if resolved.teacher and not _is_location(resolved.teacher):
        lookup_by_name("teacher", resolved.teacher, choices)
    is_mpc = resolved.teacher in (*task.teachers.names_with_costs, "mpc")
    if not is_mpc and (search_options := explicit.keys() - {"teacher"}):
        raise InputError(f"--{min(search_options)} is for MPC teachers, and {resolved.teacher} is not one")
    return resolved


def describe_teacher(options: TeacherOptions) -> dict[str, Any]:
    """Return `options` as a manifest or checkpoint stores them, without any local path."""
    name = options.teacher or ""
    is_local = Path(name, METADATA_FILE).exists() and name not in ALGORITHMS
    return dataclasses.asdict(options) | {"teacher": f"./{Path(name).resolve().name}" if is_local else name}


def compute_teacher_fingerprint(task: Task, options: TeacherOptions) -> str:
    """Identify a teacher that is a checkpoint, which could be replaced before a run resumes."""
    if not options.teacher or options.teacher in task.teachers.names:
        return ""
    return find_checkpoint(task, options.teacher).fingerprint


def create_teacher(task: Task, options: TeacherOptions, *, returns_action_costs: bool = True) -> Policy:
    """Create the teacher that `options` names, or the default one of `task`."""
    if not (name := options.teacher or next(iter(task.teachers.names), None)):
        raise InputError(
            f"{task.name} has no teacher to label states: give the Plant a `teacher`, or a model (`step` and `cost`)"
        )
    if name in task.teachers.names:
        return task.teachers.create_teacher(name, options, returns_action_costs)
    if not isinstance(checkpoint := find_checkpoint(task, name), RlCheckpoint):
        raise InputError(f"{name} is a student, and a teacher is a controller or a policy from train-rl")
    return create_rl_policy(task, checkpoint)


def create_rl_policy(task: Task, checkpoint: RlCheckpoint) -> Policy:
    from lunar_pilot.baselines.policy import RlPolicy

    check_compatibility(checkpoint, task)
    assert task.rl
    return RlPolicy.from_checkpoint(checkpoint, task.rl.preprocess_observations)


def is_scripted(task: Task, name: str | Path) -> bool:
    """Return whether `name` is a policy of `task` that has no checkpoint."""
    if not isinstance(name, str):
        return False
    name = normalize_name(name)
    return name in (*task.teachers.names, *BASELINE_POLICIES) or name.startswith(CONSTANT_PREFIX)


def _create_backup(task: Task) -> BackupPolicy:
    if not task.safety.create_backup:
        raise InputError(
            f"the recover shield needs a model (`step`) and a safe set (`safe`), and {task.name} lacks one or both:"
            " add what is missing, or use --shield disagree"
        )
    return task.safety.create_backup()


def _parse_constant_action(text: str, codec: ActionCodec) -> Any:
    """A discrete action is an index. Otherwise, give one number for every part, or each one's between colons."""
    if codec.is_discrete:
        return lookup_by_name("constant action", text, {str(index): index for index in range(len(codec.names))})
    if isinstance(codec, ContinuousCodec):
        low = codec.low
        high = codec.high
    else:
        low = np.zeros(codec.action_shape)
        high = np.array(codec.option_counts) - 1.0
    try:
        action = np.broadcast_to(np.array(re.split("[:,]", text), codec.dtype), codec.action_shape)
        if ((low <= action) & (action <= high)).all():
            return action
    except ValueError:
        pass
    bounds = ":".join(f"{lower:g}" for lower in low), ":".join(f"{upper:g}" for upper in high)
    raise InputError(f"constant action {text!r} must give {':'.join(codec.names)}, from {bounds[0]} to {bounds[1]}")


def create_scripted_policy(task: Task, name: str) -> Policy:
    """Create one of the controllers of `task`, a baseline policy, or `constant:K`."""
    name = normalize_name(name)
    if name == "random":
        return RandomPolicy(task.actions)
    if name == "repeat":
        return RepeatPolicy(task.actions.noop_action)
    if name == "worst" and task.safety.create_adversary:
        return task.safety.create_adversary()
    if name == "worst":
        backup = _create_backup(task)
        return WorstAcceptedPolicy(
            backup, create_teacher(task, TeacherOptions(teacher=task.teachers.names_with_costs[0]))
        )
    if name.startswith(CONSTANT_PREFIX):
        return ConstantPolicy(_parse_constant_action(name.removeprefix(CONSTANT_PREFIX), task.actions))
    lookup_by_name("pilot", name, dict.fromkeys((*task.teachers.names, *BASELINE_POLICIES)))
    return task.teachers.create_teacher(name, TeacherOptions(), False)


def create_shield(task: Task, name: str, margin: float = 0.0) -> Shield:
    """Create the shield `name`. `margin` is the extra cost that the shield `cost` allows."""
    lookup_by_name("shield", name, dict.fromkeys(SHIELD_NAMES))
    if name == "recover" and task.safety.create_recover_shield:
        return task.safety.create_recover_shield()
    if name == "recover":
        return RecoverShield(_create_backup(task))
    if name == "cost":
        return CostShield(margin)
    return DisagreeShield(task.actions) if name == "disagree" else NoShield()
