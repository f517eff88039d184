"""A plant's actions, faults, noise, delay, setpoints and safe set."""

from typing import ClassVar

import numpy as np
import pytest
from gymnasium import spaces
from slider import (
    FIELDS,
    STEP_SECONDS,
    SliderEnv,
    create_plant,
    get_returns,
    predict_state,
    run_plain_loop,
    run_plant,
    select_force,
    set_strength,
)

from lunar_pilot.core.errors import InputError
from lunar_pilot.pipeline import Plant
from lunar_pilot.runtime import load_controller
from lunar_pilot.tasks.registry import find_task, find_template
from lunar_pilot.teachers.simple import ConstantPolicy, RandomPolicy


class WideEnv(SliderEnv):
    action_space = spaces.Box(-0.1, 0.3, (4, 8), np.float32)

    def compute_force(self, action):
        assert self.action_space.contains(action)
        return float(action.mean())


class GearEnv(SliderEnv):
    action_space = spaces.MultiDiscrete([3, 2], start=[-1, 1])

    def compute_force(self, action):
        assert self.action_space.contains(action)
        return action[0] * action[1] / 2


class TwinEnv(SliderEnv):
    """Two motors, of which the second also pushes a gauge, so that their strengths can be told apart."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = spaces.Box(-1, 1, (2,), np.float64)
    rear_strength = 1.0
    gauge = 0.0

    def get_observation(self):
        return np.array([self.position, self.speed, self.gauge])

    def compute_force(self, action):
        self.gauge = self.rear_strength * action[1]
        return self.strength * action[0] + self.gauge

    def reset(self, **arguments):
        self.gauge = 0.0
        return super().reset(**arguments)


def predict_twin_state(state, action, strength):
    speed = state[1] + STEP_SECONDS * (strength[0] * action[0] + strength[1] * action[1])
    return state[0] + STEP_SECONDS * speed, speed, strength[1] * action[1]


def create_twin_plant(**options):
    return create_plant(
        TwinEnv,
        lambda observation: np.tile(select_force(observation), 2),
        fields=FIELDS | {"gauge": "N"},
        fault={"front": set_strength, "rear": lambda env, strength: setattr(env, "rear_strength", strength)},
        **{"worst": {"front": 0.3, "rear": 0.8}} | options,
    )


class TrackingEnv(SliderEnv):
    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
    target = 0.0
    metadata: ClassVar = {}

    def get_observation(self):
        return np.array([self.position, self.speed, self.target])


def create_tracking_plant(**options):
    return create_plant(
        TrackingEnv,
        lambda observation: select_force([observation[0] - observation[2], observation[1]]),
        fields=FIELDS | {"target": "m"},
        **{"setpoints": {"target": (-1, 3)}, "set_setpoint": setattr} | options,
    )


def write_scenario(directory, text):
    path = directory / "scenario.toml"
    path.write_text(text)
    return str(path)


def get_slot_ranges(plant):
    return {slot.field: slot.range for slot in find_template(find_task(plant), None).slots}


def test_names_default_to_numbers_and_actions_stay_unrounded():
    forces = np.linspace(-0.1, 0.3, 32)
    plant = Plant(WideEnv, teacher=lambda observation: forces, success=lambda *_: True)
    task = find_task(plant)
    assert list(task.features.descriptions) == ["observation_0", "observation_1"]
    assert task.actions.names == tuple(f"action_{index}" for index in range(32))
    assert run_plant(plant, [0])[0].actions[0] == forces.tolist()
    assert find_template(task, None).codec == task.actions


@pytest.mark.parametrize("answer", [np.array([-1, 2]), ["Back", "high"]])
def test_multi_discrete_has_one_question_per_part(answer):
    parts = {"direction": ["back", "stop", "forward"], "gear": ["low", "high"]}
    plant = create_plant(GearEnv, lambda observation: answer, actions=parts)
    episodes = run_plant(plant)
    assert episodes[0].actions[0] == [0, 1]
    assert get_returns(episodes) == run_plain_loop(GearEnv(), lambda: lambda observation: np.array([-1, 2]))
    questions = find_template(find_task(plant), None).questions
    assert {name: list(question.criteria) for name, question in questions.items()} == parts


def test_multi_discrete_values_can_still_be_listed():
    plant = create_plant(GearEnv, lambda observation: [1, 2], actions={"stop": [0, 1], "rush": [1, 2]})
    assert run_plant(plant, [0])[0].actions[0] == 1


def test_building_a_task_runs_no_episode_and_no_teacher():
    class StillEnv(SliderEnv):
        step = None

    plant = create_plant(StillEnv, lambda observation: 1 / 0, fault=set_strength, success=None)
    assert find_task(plant).actions.names == ("action_0",)


def test_random_faults_fall_inside_episodes_as_they_really_last():
    plant = create_plant(fault=set_strength)
    episodes = run_plant(plant, range(40), faults="random")
    assert [episode.result["fault_occurred"] for episode in episodes] == [bool(e.config.faults) for e in episodes]
    assert 25 <= sum(episode.result["fault_occurred"] for episode in episodes) < 40
    with pytest.raises(InputError, match=r"ends by 5 s"):
        run_plant(plant, faults="0.05", fault_at="10")


def test_a_fault_after_the_end_is_recorded_as_not_having_occurred(tmp_path):
    scenario = write_scenario(tmp_path, "[[faults]]\nstrength = 0.5\nat = 20")
    (episode,) = run_plant(create_plant(fault=set_strength), [0], scenario=scenario)
    assert episode.config.faults and not episode.result["fault_occurred"]


def test_a_shared_environment_recovers_from_a_fault():
    env = SliderEnv()
    actual = run_plant(create_plant(env, fault=set_strength), faults="0.3", fault_at="1")
    expected = run_plant(create_plant(fault=set_strength), faults="0.3", fault_at="1")
    assert get_returns(actual) == get_returns(expected)
    assert env.strength == 1


def test_random_named_faults_keep_their_own_bounds():
    faults = [
        fault
        for episode in run_plant(create_twin_plant(), range(60), faults="random")
        for fault in episode.config.faults
    ]
    lowest = {part: min(fault.strength for fault in faults if fault.part == part) for part in ("front", "rear")}
    assert 0.3 <= lowest["front"] < 0.5
    assert 0.8 <= lowest["rear"] < 0.9


def test_each_named_fault_is_applied_and_estimated(tmp_path):
    text = "[[faults]]\npart = 'front'\nstrength = 0.4\nat = 0\n[[faults]]\npart = 'Rear'\nstrength = 0.9\nat = 0"
    plant = create_twin_plant(step=predict_twin_state)
    policy = RandomPolicy(find_task(plant).actions)
    (episode,) = run_plant(plant, [0], policy, scenario=write_scenario(tmp_path, text))
    estimates = episode.features[-1]
    assert (estimates["front_strength"], estimates["rear_strength"]) == pytest.approx((40, 90), abs=0.1)
    assert episode.config.get_min_strength() == 0.4


def test_a_teacher_can_ask_for_the_estimated_strength():
    plant = create_plant(teacher=lambda observation, strength: [strength], step=predict_state, fault=set_strength)
    (episode,) = run_plant(plant, [0], faults="0.6", fault_at="1")
    assert episode.actions[0] + episode.actions[-1] == pytest.approx([1, 0.6], abs=1e-2)


def test_noise_reaches_the_policy_and_not_the_safe_set():
    plant = create_plant(noise={"speed": 0.5}, safe=lambda state: 0.01 - abs(state[1]))
    episodes = run_plant(plant, range(25), ConstantPolicy(np.zeros(1)))
    speeds = [features["speed"] for episode in episodes for features in episode.features]
    assert np.std(speeds) == pytest.approx(0.5, rel=0.08)
    assert np.abs(speeds).max() <= 1.5
    assert len({features["position"] for features in episodes[0].features}) == 1
    assert {episode.result["min_margin"] for episode in episodes} == {0.01}
    assert run_plant(plant, [7], ConstantPolicy(np.zeros(1)))[0].features == episodes[7].features


def test_a_delayed_action_takes_effect_later_and_shows_in_the_features():
    def create_delayed_teacher():
        pending = [np.zeros(1), np.zeros(1)]
        return lambda observation: (pending.append(select_force(observation)), pending.pop(0))[1]

    plant = create_plant(delay=2, actuators={"force": "N"})
    episodes = run_plant(plant, template=find_template(find_task(plant), None))
    assert get_returns(episodes) == run_plain_loop(SliderEnv(), create_delayed_teacher)
    assert [[features["previous_2_force"]] for features in episodes[0].features] == [
        [0],
        [0],
        *episodes[0].actions[:-2],
    ]


def test_history_has_the_previous_action_and_each_change():
    plant = create_plant(history=True, actuators={"force": "N"})
    (episode,) = run_plant(plant, [0], template=find_template(find_task(plant), None))
    forces = [features["previous_force"] for features in episode.features]
    assert forces == [0, *np.ravel(episode.actions[:-1])]
    assert [features["speed_change"] / STEP_SECONDS for features in episode.features] == pytest.approx(forces)


@pytest.mark.parametrize("safe", [lambda state: 0.9 - abs(state[1]), lambda state: abs(state[1]) <= 0.9])
def test_leaving_the_safe_set_fails_an_episode_that_returns_to_it(safe):
    episodes = run_plant(create_plant(safe=safe), range(10))
    assert {episode.result["violated"] for episode in episodes} == {False, True}
    for episode in episodes:
        margin = 0.9 - max(abs(features["speed"]) for features in episode.features)
        assert abs(episode.result["final_state"][0]) < 0.2
        assert episode.result["violated"] == (margin < 0) == (episode.result["outcome"] == "failed")
        assert episode.result["min_margin"] == (margin if isinstance(safe([0.0, 0.0]), float) else None)


def test_setpoints_are_drawn_from_their_range_and_change_in_some_episodes():
    episodes = run_plant(create_tracking_plant(), range(30))
    targets = [[features["target"] for features in episode.features] for episode in episodes]
    assert -1 <= np.min(targets) < -0.5
    assert 2.5 < np.max(targets) <= 3
    assert {len(set(episode_targets)) for episode_targets in targets} == {1, 2}


def test_a_scenario_schedules_a_setpoint(tmp_path):
    scenario = write_scenario(tmp_path, "[[setpoint_changes]]\nname = 'target'\nvalue = 0.5\nat = 1")
    (episode,) = run_plant(create_tracking_plant(), [0], scenario=scenario)
    assert [features["target"] for features in episode.features] == [0] * 8 + [0.5] * 32
    assert episode.result["final_state"][0] == pytest.approx(0.5, abs=0.05)


def test_a_controller_takes_a_setpoint_at_run_time():
    controller = load_controller("teacher", task=create_tracking_plant(), shield="off")
    controller.reset()
    controller.set_setpoint("target", 0.25)
    assert controller.select_action(np.zeros(3)).tolist() == [0.5]


def test_prompt_ranges_cover_declared_values_and_an_untrained_policy():
    low, high = get_slot_ranges(create_tracking_plant(set_setpoint=None))["target"]  # which stays at 0
    assert low <= -1 and high >= 3
    plant = create_plant()
    template = find_template(find_task(plant), None)
    episodes = run_plant(plant, range(100, 130), ConstantPolicy(np.full(1, 0.2)))
    is_clipped = [bool(template.list_clipped_features(row)) for episode in episodes for row in episode.features]
    assert np.mean(is_clipped) < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"actuators": ["left", "right"]}, "2 are named, and the environment's action has 1"),
        ({"actuators": {"force": 1.0}}, "the unit of force is 1.0"),
        ({"actuators": ["force"], "actions": {"stop": 0, "go": 1}}, "not both"),
        ({"actions": ["stop", "go"]}, "use `actuators` for continuous actions"),
        ({"env": GearEnv, "actuators": ["a", "b"]}, "not a Box of floats"),
        ({"env": GearEnv, "actions": {"a": ["x", "y"], "b": ["x", "y"]}}, "a has 2 options"),
        ({"env": lambda: None}, "not a Gymnasium environment"),
        ({"noise": {"sped": 0.1}}, "unknown field in noise: 'sped'"),
        ({"noise": {"speed": -1}}, "noise speed: input should be greater than or equal to 0"),
        ({"delay": 0.05}, "delay: input should be a valid integer"),
        ({"period": 0}, "period: input should be greater than 0"),
        ({"setpoints": {"target": (0, 1)}}, "unknown field in setpoints: 'target'"),
        ({"set_setpoint": setattr}, "needs `setpoints`"),
        ({"fault": {"left": set_strength}, "worst": {"right": 0.5}}, "one for each name in `fault`"),
        ({"fault": 0.5}, "fault: give a function"),
        ({"cost": lambda state, action: 0.0}, "`cost` needs `step`"),
        ({"fields": {"strength": "", "speed": ""}, "step": predict_state}, "'strength' is reserved"),
        ({"teacher": lambda observation, strength: 0}, "`strength` is estimated from `step"),
        ({"setpoints": {"speed": (1, 2)}, "set_setpoint": lambda *_: None}, "next observation has"),
    ],
)
def test_a_mistake_in_a_plant_is_named(options, message):
    with pytest.raises(InputError) as error:
        run_plant(create_plant(**options), [0])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[faults]]\npart = 'side'\nstrength = 0.5\nat = 0", "'side': choose from front, rear"),
        ("noise = 2", "declares none"),
        ("[[setpoint_changes]]\nname = 'speed'\nvalue = 1", "need the Plant's `setpoints`"),
        ("worst = 1", "worst: unknown key"),
    ],
)
def test_a_mistake_in_a_scenario_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        run_plant(create_twin_plant(), scenario=write_scenario(tmp_path, text))
