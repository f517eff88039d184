"""For any teacher and environment, our result equals that of a plain Gymnasium loop."""

import functools

import numpy as np
import pytest
from gymnasium import spaces, wrappers
from hypothesis import given
from hypothesis import strategies as st
from slider import (
    FIELDS,
    IntegralController,
    ResettingController,
    SliderEnv,
    create_plant,
    get_returns,
    run_plain_loop,
    run_plant,
    select_force,
    share_teacher,
)

from lunar_pilot import pipeline
from lunar_pilot.core.errors import InputError
from lunar_pilot.tasks.registry import find_task


class GlobalRngEnv(SliderEnv):
    def sample_position(self):
        return np.random.uniform(-2, 2)

    def compute_force(self, action):
        return super().compute_force(action) + np.random.normal(scale=0.1)


class ClassStateEnv(SliderEnv):
    wind = 0.0

    def sample_position(self):
        ClassStateEnv.wind = self.np_random.uniform(-0.2, 0.2)
        return super().sample_position()

    def compute_force(self, action):
        return super().compute_force(action) + ClassStateEnv.wind


class OwnRngEnv(SliderEnv):
    """Ignores the seed, so a new instance for each episode would repeat one start."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def sample_position(self):
        return self.rng.uniform(-2, 2)


class GoalEnv(SliderEnv):
    def step(self, action):
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward, abs(self.position) < 0.1, truncated, info


class BufferEnv(SliderEnv):
    """Returns the same array at every step."""

    def __init__(self):
        self.buffer = np.zeros(2)

    def get_observation(self):
        self.buffer[:] = self.position, self.speed
        return self.buffer


def create_singleton_factory():
    env = SliderEnv()
    return lambda: env


ENV_FACTORIES = {
    "plain": lambda: SliderEnv,
    "global rng": lambda: GlobalRngEnv,
    "class state": lambda: ClassStateEnv,
    "goal": lambda: GoalEnv,
    "buffer": lambda: BufferEnv,
    "singleton": create_singleton_factory,
}
WRAPPERS = [
    lambda env: env,
    lambda env: wrappers.TimeLimit(env, 7),
    lambda env: wrappers.TransformReward(env, lambda reward: 3 * reward + 1),
    lambda env: wrappers.TransformAction(env, lambda action: action / 2, env.action_space),
    lambda env: wrappers.DtypeObservation(env, np.float32),
]


class CallbackController(IntegralController):
    """A copy's callback would still update the original."""

    def __init__(self):
        self.reset()
        self.callback = lambda observation: IntegralController.act(self, observation)

    def reset(self):
        self.integral = 0.0

    def act(self, observation):
        return self.callback(observation)


def create_closure_teacher():
    controller = IntegralController()
    return lambda observation: controller(observation)


def create_cached_teacher():
    get_controller = functools.cache(IntegralController)
    return lambda observation: get_controller()(observation)


def create_nonlocal_teacher():
    previous = 0.0

    def select_action(observation):
        nonlocal previous
        previous = 0.5 * previous + 0.5 * select_force(observation)
        return previous

    return select_action


def create_latching_teacher():
    """Its shared state changes only some way into an episode."""
    mode = {"is_gentle": False}

    def select_action(observation):
        if abs(observation[1]) > 0.6:
            mode["is_gentle"] = True
        return select_force(observation) * (0.8 if mode["is_gentle"] else 1.0)

    return select_action


# For each kind: a function that creates our teacher, and one that creates the plain loop's `get_teacher`.
TEACHERS = {
    "function": (lambda: select_force, lambda: share_teacher(select_force)),
    "class": (lambda: IntegralController, lambda: IntegralController),
    "instance": (IntegralController, lambda: IntegralController),
    "method": (lambda: IntegralController().act, lambda: IntegralController),
    "partial": (lambda: functools.partial(IntegralController.act, IntegralController()), lambda: IntegralController),
    "uncopyable": (ResettingController, lambda: IntegralController),
    "callback": (CallbackController, lambda: IntegralController),
    "closure": (create_closure_teacher, lambda: share_teacher(create_closure_teacher())),
    "cached": (create_cached_teacher, lambda: share_teacher(create_cached_teacher())),
    "nonlocal": (create_nonlocal_teacher, lambda: share_teacher(create_nonlocal_teacher())),
    "latch": (create_latching_teacher, lambda: create_latching_teacher),
}


@pytest.mark.parametrize("teacher_kind", TEACHERS)
def test_every_kind_of_teacher_matches_a_plain_loop(teacher_kind):
    create_teacher, create_reference = TEACHERS[teacher_kind]
    actual = get_returns(run_plant(create_plant(teacher=create_teacher())))
    assert actual == run_plain_loop(SliderEnv(), create_reference())


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@given(
    env_kind=st.sampled_from(list(ENV_FACTORIES)),
    teacher_kind=st.sampled_from(list(TEACHERS)),
    wrap=st.sampled_from(WRAPPERS),
    seeds=st.lists(st.integers(0, 99), min_size=2, max_size=3),
)
def test_any_teacher_environment_and_wrapper_match_a_plain_loop(env_kind, teacher_kind, wrap, seeds):
    create_teacher, create_reference = TEACHERS[teacher_kind]
    create_env = ENV_FACTORIES[env_kind]()
    actual = get_returns(run_plant(create_plant(lambda: wrap(create_env()), create_teacher()), seeds))
    assert actual == pytest.approx(run_plain_loop(wrap(create_env()), create_reference(), seeds), rel=1e-12)


def test_a_survey_leaves_no_state_in_the_teacher():
    plant = create_plant(teacher=create_closure_teacher(), success=None)  # so that the teacher sets the threshold
    assert get_returns(run_plant(plant)) == run_plain_loop(SliderEnv(), share_teacher(create_closure_teacher()))


def test_only_shared_state_makes_episodes_sequential():
    batch_sizes = {
        kind: find_task(create_plant(teacher=TEACHERS[kind][0]())).environment.max_batch_size for kind in TEACHERS
    }
    assert {kind for kind, size in batch_sizes.items() if size == 1} == {
        "uncopyable",
        "callback",
        "closure",
        "cached",
        "nonlocal",
    }


@pytest.mark.parametrize("create_env", [OwnRngEnv, lambda: wrappers.NormalizeObservation(SliderEnv())])
def test_an_environment_that_carries_state_runs_as_one_instance(create_env):
    plant = create_plant(create_env)
    assert get_returns(run_plant(plant)) == pytest.approx(run_plain_loop(create_env(), share_teacher(select_force)))
    assert "depends on earlier episodes" in find_task(plant).environment.describe_seeding_problem()


def test_compare_refuses_an_environment_that_ignores_its_seed(tmp_path):
    class UnseededEnv(SliderEnv):
        def sample_position(self):
            return np.random.default_rng().uniform(-2, 2)

    with pytest.raises(InputError, match=r"reset\(seed=0\) gives a different start each time"):
        pipeline.compare(["teacher", "random"], task=create_plant(UnseededEnv), seeds="0-1", out=tmp_path / "out")


def test_episodes_leave_the_global_generator_alone():
    np.random.seed(7)
    run_plant(create_plant(GlobalRngEnv))
    assert np.random.random() == np.random.RandomState(7).random()


@pytest.mark.parametrize(("step_limit", "expected"), [(1500, 1500), (np.inf, 1000)])
def test_an_undeclared_episode_length_is_found(monkeypatch, step_limit, expected):
    monkeypatch.setattr("lunar_pilot.tasks.plant.survey.MAX_LENGTH_PROBE_STEPS", 1600)
    monkeypatch.setattr(SliderEnv, "step_limit", step_limit)
    assert len(run_plant(create_plant(), [0])[0].actions) == expected


class DictEnv(SliderEnv):
    """Gymnasium sorts the keys, so `drift` is flattened before `position`."""

    observation_space = spaces.Dict(
        {
            "position": spaces.Box(-9, 9, (1,), float),
            "drift": spaces.Box(-9, 9, (2,), float),
            "mode": spaces.Discrete(3),
        }
    )

    def get_observation(self):
        return {"position": np.array([self.position]), "drift": np.array([self.speed, 5.0]), "mode": 2}


def select_force_from_dict(observation):
    assert observation["mode"] == 2
    return select_force([observation["position"][0], observation["drift"][0]])


def test_dict_fields_are_matched_by_key():
    fields = {"Position": "m", "mode": "", "drift": "m/s"}
    plant = create_plant(DictEnv, select_force_from_dict, fields=fields, success=lambda last, _: last["mode"] == 2)
    episodes = run_plant(plant)
    assert get_returns(episodes) == run_plain_loop(DictEnv(), share_teacher(select_force_from_dict))
    start = DictEnv().reset(seed=0)[0]["position"][0]
    assert list(episodes[0].features[0].items()) == [("position", start), ("mode", 2), ("drift_0", 0), ("drift_1", 5)]
    with pytest.raises(InputError, match="name each of drift_0, drift_1, mode, position"):
        find_task(create_plant(DictEnv, fields=FIELDS))


def test_a_flattened_dict_is_still_matched_by_key():
    def create_env():
        return wrappers.FlattenObservation(wrappers.FilterObservation(DictEnv(), ["position", "drift"]))

    def select_flat_force(observation):
        return select_force([observation[2], observation[0]])

    episodes = run_plant(create_plant(create_env, select_flat_force, fields={"position": "m", "drift": "m/s"}))
    assert get_returns(episodes) == run_plain_loop(create_env(), share_teacher(select_flat_force))
    assert episodes[0].features[0]["position"] == DictEnv().reset(seed=0)[0]["position"][0]
