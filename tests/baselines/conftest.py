from pathlib import Path

import pytest

from lunar_pilot import pipeline
from lunar_pilot.baselines import resume, training


@pytest.fixture
def interrupt_training(monkeypatch):
    """Run `train-rl`, and interrupt it at its first save after `min_step_count` steps. Returns the state's path."""

    def run_until_interrupt(algorithm, min_step_count, out, **options):
        def save_and_interrupt(path, run, create_env):
            if run.trainer.step_count > min_step_count:
                resume.save_state(path, run, create_env)
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(training, "save_state", save_and_interrupt)
            pipeline.train_rl(algorithm, out=out, save_every=0, **options)
        state_path = Path(f"{out}.partial/work/state")
        assert state_path.exists()
        return state_path

    return run_until_interrupt
