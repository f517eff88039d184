"""Assembling a `Controller` from a policy, a shield and, where they need one, a teacher."""

from dataclasses import dataclass
from typing import Any

from lunar_pilot.baselines.checkpoint import RlCheckpoint
from lunar_pilot.core.controller import Controller
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.instructions import InstructionTracker
from lunar_pilot.core.interfaces import FeatureExtractor, Policy, Shield
from lunar_pilot.core.validation import normalize_name, translate_validation_errors
from lunar_pilot.prompts.history_buffer import HistoryExtractor
from lunar_pilot.prompts.template import Template
from lunar_pilot.runtime import registry
from lunar_pilot.runtime.instructions import create_instruction_tracker
from lunar_pilot.runtime.policies import LoadedPolicy, TaskReference, load_policy
from lunar_pilot.shield.rules import HoldLastAction, NoShield
from lunar_pilot.students.backend import BackendName, Precision
from lunar_pilot.tasks.task import Task
from lunar_pilot.tasks.teacher_options import TeacherOptions

DEFAULT_TEACHER_OPTIONS = TeacherOptions()


@dataclass(frozen=True)
class ControllerSetup:
    """A controller, and the resolved choices that it was built from."""

    controller: Controller
    loaded: LoadedPolicy
    shield_name: str
    margin: float | None  # None unless the shield is `cost`
    teacher_options: TeacherOptions
    hint_name: str | None  # whose action a hinted prompt holds

    @property
    def task(self) -> Task:
        return self.loaded.task

    @property
    def extra_inputs(self) -> str | None:
        """What the policy is given besides the observation."""
        if isinstance(self.loaded.checkpoint, RlCheckpoint):
            return self.loaded.checkpoint.extra_inputs
        return self.hint_name and f"hints from {self.hint_name}"


def create_feature_extractor(task: Task, template: Template | None) -> FeatureExtractor:
    """Create the extractor of `task`, which also computes the history features of `template` if it has any."""
    extractor = task.features.create_extractor()
    # A format 2 checkpoint has the standard history names in its slots, and no definitions.
    history = template and template.define_history(task.features.descriptions, task.actions).history
    return HistoryExtractor(extractor, history, task.actions) if history else extractor


def assemble_controller(
    task: Task, policy: Policy, shield: Shield, teacher: Policy | None = None, hint_policy: Policy | None = None
) -> Controller:
    """Add the feature extractor and the environment adapter of `task` to the given components."""
    # A user's solver may fail to answer. A network that does so is damaged, which NoShield reports.
    is_unshielded = isinstance(shield, NoShield)
    is_network = getattr(policy, "is_network", Policy.is_network)  # a user's object need not subclass Policy
    if task.is_user_defined and is_unshielded and not is_network:
        shield = HoldLastAction(NoShield(allow_invalid=True), task.actions)
    elif task.is_user_defined and shield.requires_teacher:
        shield = HoldLastAction(shield, task.actions)
    extractor = create_feature_extractor(task, getattr(policy, "template", None))
    tracker = InstructionTracker(task.instructions.binding) if task.instructions else None
    return Controller(policy, shield, extractor, teacher, hint_policy, task.environment.create_adapter(), tracker)


def _get_inherited_teacher(loaded: LoadedPolicy) -> dict[str, Any] | None:
    if loaded.student_checkpoint:
        return dict(loaded.student_checkpoint.metadata.provenance.teacher)
    is_mpc = loaded.is_built_in and loaded.name in loaded.task.teachers.names_with_costs
    return {"teacher": loaded.name} if is_mpc else None


def build_controller(
    loaded: LoadedPolicy,
    shield_name: str | None = None,
    *,
    margin: float | None = None,
    teacher_options: TeacherOptions = DEFAULT_TEACHER_OPTIONS,
    record_labels: bool = False,
    hint_name: str | None = None,
) -> ControllerSetup:
    """Put a shield on a loaded policy.

    Args:
        loaded: The policy. It holds episode state, so run only one controller on it at a time.
        shield_name: Default: the task's.
        margin: The extra cost that the shield `cost` allows.
        teacher_options: Default: the teacher that trained the policy, or else the task's.
        record_labels: Whether to run the teacher at each step even if the shield does not need it.
        hint_name: The scripted policy whose action a hinted prompt holds. Default: the teacher.
    """
    task = loaded.task
    shield_name = normalize_name(shield_name or task.safety.default_shield)
    teacher_options = registry.resolve_teacher_options(task, teacher_options, _get_inherited_teacher(loaded))
    teacher_name = teacher_options.teacher
    uses_hint = bool(loaded.template and loaded.template.uses_hint)
    if margin and shield_name != "cost":
        raise InputError(f"--margin is for --shield cost, and the shield is {shield_name}")
    if shield_name == "cost" and teacher_name not in task.teachers.names_with_costs:
        remedy = "choose an MPC --teacher" if task.teachers.names_with_costs else "give the plant a model"
        raise InputError(
            f"the teacher {teacher_name} gives no costs to compare: {remedy} (`step` and `cost`, with discrete"
            " actions), or use --shield disagree"
        )
    if hint_name and not uses_hint:
        raise InputError("--hint is for a student that was trained on a hinted template")

    margin = (margin or 0.0) if shield_name == "cost" else None
    shield = registry.create_shield(task, shield_name, margin or 0.0)
    hint_name = (hint_name or teacher_name) if uses_hint else None
    is_labelled = shield.requires_teacher or (record_labels and teacher_name is not None)
    is_policy_teacher = loaded.is_built_in and loaded.name == teacher_name
    teacher = None
    if is_labelled or is_policy_teacher or (hint_name and hint_name == teacher_name):
        needs_costs = record_labels or shield_name == "cost"
        teacher = registry.create_teacher(task, teacher_options, returns_action_costs=needs_costs)
    hint_policy = None
    if hint_name:
        hint_policy = teacher if hint_name == teacher_name else registry.create_scripted_policy(task, hint_name)
    policy = teacher if teacher and is_policy_teacher else loaded.policy
    controller = assemble_controller(task, policy, shield, teacher if is_labelled else None, hint_policy)
    controller.instruction_tracker = create_instruction_tracker(loaded)
    return ControllerSetup(controller, loaded, shield_name, margin, teacher_options, hint_name)


def load_controller(
    pilot: Any,
    task: TaskReference = None,
    *,
    shield: str | None = None,
    margin: float | None = None,
    teacher: str | None = None,
    backend: BackendName = "auto",
    device: str = "auto",
    precision: Precision = "fp32",
) -> Controller:
    """Load a controller for your own loop. It gives the same actions as `shield-eval` with the same options.

    Args:
        pilot: A checkpoint's directory or Hub id, a built-in policy's name such as "nano" or "mpc", or a policy object.
        task: A `Plant`, its file, "arcade" or "gym". Default: the checkpoint's, if that is built in.
        shield: "recover", "off", "disagree" or "cost". Default: "recover" if the task has a model and a safe set.
        margin: The extra cost that the shield "cost" allows.
        teacher: The teacher for a shield that consults one. Default: the one that trained the student.
        backend: "auto", "torch" or "mlx", for a pretrained student.
        device: "auto", "cpu", "cuda", "cuda:N", "mps" or "gpu".
        precision: "fp32", "bf16" or "auto", for a pretrained student on torch.
    Returns:
        A controller. Call its `reset` before each episode, and its `select_action` at each step.
    """
    if margin is not None and not margin >= 0:
        raise InputError(f"margin must be at least 0, not {margin!r}")
    with translate_validation_errors():
        teacher_options = TeacherOptions(teacher=teacher)
    loaded = load_policy(pilot, task, backend=backend, device=device, precision=precision)
    controller = build_controller(loaded, shield, margin=margin, teacher_options=teacher_options).controller
    if (tracker := controller.instruction_tracker) and tracker.reader and tracker.reads_schedule:
        tracker.reader.load_networks()  # otherwise the first instruction would stall a running control loop
    return controller
