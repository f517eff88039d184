import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from slider import SliderEnv, create_plant, predict_state, set_strength

from lunar_pilot.core.errors import InputError
from lunar_pilot.runtime import ShieldWrapper

LIMIT = 3.0  # m
PLANT = create_plant(
    teacher=None, step=predict_state, safe=lambda state: abs(state[0]) < LIMIT, fault=set_strength, worst=0.5
)


@pytest.mark.filterwarnings("ignore::UserWarning")  # about the slider's own spaces, and that it is wrapped
def test_wrapper_passes_the_environment_checks():
    from stable_baselines3.common.env_checker import check_env as check_sb3_env

    spec = gymnasium.envs.registration.EnvSpec("Slider-v0", SliderEnv)
    env = ShieldWrapper(gymnasium.make(spec), PLANT)
    check_env(env, skip_render_check=True)
    check_sb3_env(env)
    assert isinstance(gymnasium.make(env.spec), ShieldWrapper)


def test_wrapper_executes_what_it_reports():
    env = ShieldWrapper(SliderEnv(), PLANT, veto_penalty=0.25)
    plain_env = SliderEnv()
    for each_env in (env, plain_env):
        each_env.reset(seed=1)
        set_strength(each_env, 0.5)
    veto_count = 0
    for _ in range(80):
        observation, reward, _, _, info = env.step(np.array([1.5]))
        expected_observation, expected_reward, *_ = plain_env.step(info["executed_action"])
        assert observation.tolist() == expected_observation.tolist()
        assert reward == expected_reward - 0.25 * info["vetoed"]
        assert info["vetoed"] == (info["executed_action"][0] != 1)
        assert info["protected"]
        assert observation[0] < LIMIT
        veto_count += info["vetoed"]
    assert 0 < veto_count < 80
    assert observation[0] > 0.9 * LIMIT
    assert env.step(np.array([np.nan]))[4]["veto_reason"] == "not_finite"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((SliderEnv(), PLANT, -1), "veto_penalty must be"),
        ((SliderEnv(), create_plant()), "needs a model"),
        ((SliderEnv(), "arcade"), "is for a Plant"),
        ((gymnasium.wrappers.RescaleAction(SliderEnv(), np.zeros(1), np.ones(1)), PLANT), "action space is"),
        ((SliderEnv, PLANT), "env must be one Gymnasium environment"),
    ],
)
def test_invalid_argument_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        ShieldWrapper(*arguments)
