"""However a stage is interrupted, it leaves no partial output, and resumes to the same result."""

import errno
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import hypothesis.strategies as st
import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from output_utils import read_outputs

from lunar_pilot.core.errors import InputError
from lunar_pilot.pipeline import collection, episodes, option_parsers, options
from lunar_pilot.pipeline.cli import main
from lunar_pilot.pipeline.option_groups import RolloutOptions
from lunar_pilot.tasks.registry import find_task, find_template

pytestmark = pytest.mark.usefixtures("use_tmp_directory")

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
TRAINING_OPTIONS = "--steps 4 --batch 8 --save-every 0 --backend torch"
COMMANDS = {
    "generate": "generate --flights 6 --workers 1",
    "finetune": f"finetune DATA {TRAINING_OPTIONS}",
    "finetune without snapshots": f"finetune DATA {TRAINING_OPTIONS} --save-every 60",
    "finetune on mlx": f"finetune DATA {TRAINING_OPTIONS} --backend mlx",
    "dagger": f"dagger STUDENT --data DATA --rounds 1 --flights 2 --validation-flights 1 {TRAINING_OPTIONS}",
    "shield-eval": "shield-eval random --seeds 0 --faults 1 --context 0 --workers 1",
    "compare": "compare mpc feedback --seeds 0 --faults 1 --shield off --sweep 0 --workers 1",
    "train-rl": "train-rl linear --steps 6000 --validation-flights 1 --save-every 0",
    "import-logs": "import-logs LOG",
    "export": "export DATA",
}


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(collection, "MAX_BATCH_SIZE", 2)


def parse_command(command, request):
    """Split a command, and replace DATA, STUDENT and LOG with paths."""
    Path("log.csv").write_text("x,action\n" + "".join(f"{index / 7},{'ab'[index % 2]}\n" for index in range(500)))
    fixture_names = {"DATA": "dataset", "STUDENT": "checkpoint"}
    return [
        str(request.getfixturevalue(fixture_names[word])) if word in fixture_names else word
        for word in command.replace("LOG", "log.csv").split()
    ]


@contextmanager
def emulate_windows_file_locking():
    """Make it a PermissionError to move or unlink a file that is open or mapped, or a directory that holds one."""

    def check_not_open(path):
        path = Path(path).absolute()
        process = psutil.Process()
        open_paths = [file.path for file in process.open_files()]
        if path.is_dir() and sys.platform == "linux":
            open_paths += [line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
        for open_path in open_paths:
            if f"{open_path}/".startswith(f"{path}/"):
                raise PermissionError(errno.EACCES, "The file is in use", open_path)

    def guard_operation(operation):
        def run_if_not_open(path, *args, **kwargs):
            check_not_open(path)
            return operation(path, *args, **kwargs)

        return run_if_not_open

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(os, name, guard_operation(getattr(os, name)))
        yield


@contextmanager
def intercept_renames(error=None, failing_index=None):
    """Yield a list of the renames' targets, and raise `error` in place of the rename at `failing_index`."""
    original_replace = os.replace
    targets = []

    def replace_or_fail(source, target):
        targets.append(target)
        if len(targets) - 1 == failing_index:
            raise error
        original_replace(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", replace_or_fail)
        yield targets


@contextmanager
def limit_file_size(max_bytes):
    """Make a longer write fail inside whichever library makes it, as a full disk does."""
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


@pytest.mark.parametrize("name", COMMANDS)
def test_stage_resumes_to_the_same_result_after_failed_writes(name, request, run_failing_command):
    arguments = parse_command(COMMANDS[name], request)
    with emulate_windows_file_locking(), intercept_renames() as renamed_paths:
        main([*arguments, "--out", "expected/out"])
    assert [path.name for path in Path("expected").iterdir()] == ["out"]
    expected_outputs = read_outputs("expected")

    largest_size = max(path.stat().st_size for path in Path("expected").rglob("*"))
    for fraction in (0.1, 0.9):
        with limit_file_size(int(fraction * largest_size)):
            assert "File too large" in run_failing_command(*arguments, "--out", "truncated/out")
        assert not Path("truncated/out").exists()
    main([*arguments, "--out", "truncated/out"])
    assert read_outputs("truncated") == expected_outputs
    if " " in name:
        return  # A variant differs only in which library writes.

    # Every finished file is renamed into position, so the renames are the only distinct points of interruption.
    rng = random.Random(name)
    disk_full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    for error, expected_message in ((disk_full, "No space left"), (KeyboardInterrupt(), "same command to resume")):
        with intercept_renames(error, rng.randrange(max(1, len(renamed_paths) // 2 - 1))):
            assert expected_message in run_failing_command(*arguments, "--out", "interrupted/out")
        assert not Path("interrupted/out").exists()
    main([*arguments, "--out", "interrupted/out"])
    assert read_outputs("interrupted") == expected_outputs


def test_interrupted_deletion_loses_no_rows(run_failing_command):
    def delete_one_shard(path, **_):
        for shard_path in Path(path).rglob("decisions-0000000.parquet"):
            shard_path.unlink()
            raise KeyboardInterrupt

    def replace_except_work_directory(source, target, original_replace=os.replace):
        if Path(source) == Path("again/out.partial/work").absolute():
            raise KeyboardInterrupt
        original_replace(source, target)

    arguments = COMMANDS["shield-eval"].split()
    main([*arguments, "--out", "expected/out"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shutil, "rmtree", delete_one_shard)
        run_failing_command(*arguments, "--out", "interrupted/out")
        assert read_outputs("interrupted/out") == read_outputs("expected/out")

        # Leave an unfinished run, interrupt the deletion that --overwrite starts, and repeat the first command.
        patch.setattr(os, "replace", replace_except_work_directory)
        run_failing_command(*arguments, "--out", "again/out")
        run_failing_command(*arguments, "--seeds", "1", "--overwrite", "--out", "again/out")
    main([*arguments, "--out", "again/out"])
    assert read_outputs("again/out") == read_outputs("expected/out")


def test_run_resumes_after_signals_and_excludes_a_concurrent_run(run_failing_command):
    arguments = ["generate", "--flights", "24"]
    main([*arguments, "--workers", "1", "--out", "expected/out"])
    script = "from lunar_pilot.pipeline import cli, collection; collection.MAX_BATCH_SIZE = 2; cli.main()"
    work_directory = Path("actual/out.partial/work")
    rng = random.Random(0)
    for signal_number, worker_count in ((signal.SIGKILL, 1), (signal.SIGINT, 2), (signal.SIGKILL, 2)):
        command = [sys.executable, "-c", script, *arguments, f"--workers={worker_count}", "--out", "actual/out"]
        modification_times = {path: path.stat().st_mtime_ns for path in work_directory.glob("flights-*")}
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
            while len(list(work_directory.glob("flights-*"))) == len(modification_times):
                assert process.poll() is None
                time.sleep(0.005)
            time.sleep(rng.random() / 50)
            process.send_signal(signal.SIGSTOP)
            try:
                assert "another run is writing" in run_failing_command(*arguments, "--out", "actual/out")
            finally:
                os.killpg(process.pid, signal_number)
                process.send_signal(signal.SIGCONT)
            assert "Traceback" not in process.stderr.read()
        assert not Path("actual/out").exists()
        assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    main([*arguments, "--workers", "1", "--out", "actual/out"])
    assert read_outputs("actual/out") == read_outputs("expected/out")


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("generate --horizon 201", "less than or equal to 200"),
        ("generate --beam 1025", "less than or equal to 1024"),
        ("generate --map big.toml", "at most 5000 items"),
        ("compare mpc", "2 to 50 different"),
        ("train-rl gtrxl --task arcade", "use ppo or dqn"),
        ("train-rl ppo --pixels", "are for gtrxl"),
        ("train-rl sac", "'gtrxl', 'ppo', 'dqn' or 'linear'"),
    ],
)
def test_option_beyond_a_limit_is_rejected(run_failing_command, command, expected_message):
    points = [[index / 5.001, 1] for index in range(5002)]
    Path("big.toml").write_text(f"points = {points}\npads = [{{left=0, right=99, height=1}}]")
    assert expected_message in run_failing_command(*command.split(), "--out", "out")


@given(st.text("0123456789-, .e_\u0663\u00b2randomnone", max_size=12))
def test_option_is_parsed_or_its_error_names_it(text):
    for name, parse_option in (
        ("seeds", option_parsers.parse_seed_ranges),
        ("faults", option_parsers.parse_fault_strengths),
        ("fault_at", option_parsers.parse_time_range),
    ):
        try:
            validated_options = options.ShieldEvalOptions("mpc", out="out", **{name: text})
        except ValueError as error:
            assert name in str(error)
        else:
            assert parse_option(getattr(validated_options, name))


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    name=st.sampled_from(["canyon", "bad-day", "terse"]),
    offset_fraction=st.floats(0, 1),
    length=st.integers(0, 8),
    replacement=st.sampled_from(
        ["", "1e308", "-1", "0", "nan", "inf", '""', "[]", "{}", "true", "1979-05-27", "[[1]]", "\n", ",", "\0"]
    ),
)
def test_corrupted_map_scenario_or_template_is_read_or_rejected(name, offset_fraction, length, replacement):
    task = find_task("arcade")
    text = (EXAMPLES_DIRECTORY / f"{name}.toml").read_text()
    offset = int(offset_fraction * len(text))
    (EXAMPLES_DIRECTORY / "canyon.toml").copy("canyon.toml")
    Path("file.toml").write_text(text[:offset] + replacement + text[offset + length :])
    with suppress(InputError):
        if name == "terse":
            assert find_template(task, "file.toml").action_count == 9
        else:
            rollout_options = RolloutOptions(**{"map" if name == "canyon" else "scenario": "file.toml"})
            distributions = episodes.resolve_distributions(task, rollout_options, "1", None)
            assert episodes.build_evaluation_set(distributions, "0").sample_configs(slice(None))
