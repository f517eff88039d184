"""From `shield-eval`'s options to a controller, and the latency of that controller."""

from collections import defaultdict
from itertools import islice
from typing import TypedDict

import numpy as np

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.rollout import run_episodes
from lunar_pilot.pipeline.episodes import EpisodeSet
from lunar_pilot.pipeline.options import ShieldEvalOptions
from lunar_pilot.runtime.loading import ControllerSetup, build_controller
from lunar_pilot.runtime.policies import load_policy
from lunar_pilot.tasks.registry import check_template_option

WARM_UP_STEPS = 3  # that load code and fill caches before any step is timed


class Latency(TypedDict):
    median_ms: float
    p99_ms: float


class Deadline(TypedDict):
    timed: int  # steps
    missed: int


class Timings(TypedDict):
    latency: dict[str, Latency]  # by role
    deadline: Deadline


def build_evaluation(options: ShieldEvalOptions) -> ControllerSetup:
    """Resolve every name in `options`, and check that the options fit together."""
    loaded = load_policy(
        options.pilot, options.task, backend=options.backend, device=options.device, precision=options.precision
    )
    if checkpoint := loaded.student_checkpoint:
        template = checkpoint.metadata.template
        check_template_option(loaded.task, template, options.template, checkpoint.directory)
    elif options.template:
        raise InputError(f"--template is for students, and {loaded} reads no prompt")
    setup = build_controller(
        loaded,
        options.shield,
        margin=options.margin,
        teacher_options=options,
        record_labels=options.labels,
        hint_name=options.hint,
    )
    if not options.labels and setup.controller.shield.requires_teacher:
        raise InputError(f"the shield {setup.shield_name} needs the teacher, so --no-labels needs --shield off")
    return setup


def measure_latency(setup: ControllerSetup, episode_set: EpisodeSet) -> Timings:
    """Time each step of `episode_set`, one episode at a time: a batch's time divided by its size would be too low."""
    controller = setup.controller
    create_simulator = setup.task.environment.create_simulator
    configs = episode_set.sample_configs()
    for _ in islice(run_episodes(create_simulator(), configs[:1], controller), WARM_UP_STEPS):
        pass
    roles = ["pilot"] + ["teacher"] * bool(controller.teacher) + ["shield"] * (setup.shield_name != "off")
    milliseconds = defaultdict(list)
    for config in configs:
        for step in run_episodes(create_simulator(), [config], controller):
            for role in roles:
                milliseconds[role].append(1e3 * step.seconds[role])

    # The teacher delays an action only if the shield needs it. If it is the policy too, its time already counts.
    awaits_teacher = controller.shield.requires_teacher and controller.teacher is not controller.policy
    totals = np.sum([milliseconds[role] for role in roles if role != "teacher" or awaits_teacher], axis=0)
    return Timings(
        latency={
            role: Latency(median_ms=float(np.median(times)), p99_ms=float(np.percentile(times, 99)))
            for role, times in milliseconds.items()
        },
        deadline=Deadline(timed=len(totals), missed=int((totals > 1e3 * setup.task.environment.step_seconds).sum())),
    )
