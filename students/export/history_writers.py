"""Writes the files that keep a student's history outside Python, and verifies them against the controller's code."""

from pathlib import Path

import numpy as np
import onnx

from lunar_pilot.data.files import write_bytes
from lunar_pilot.prompts.history_layout import NO_COLUMN, HistoryLayout
from lunar_pilot.prompts.template import Template
from lunar_pilot.students.export.c_source import render_c_files
from lunar_pilot.students.export.history_graph import build_history_model
from lunar_pilot.students.export.history_verification import sample_episodes, verify_features
from lunar_pilot.students.export.runtimes import find_c_compiler, open_onnx_session, run_c_model
from lunar_pilot.students.export.verification import Verification

HISTORY_ONNX_FILE = "history.onnx"
HISTORY_PROGRAM_FILES = ("history_example.c", "history.c", "model.c")


def write_history_onnx(template: Template, directory: Path) -> Verification:
    """Write `history.onnx` for the history features of `template`, and verify it with ONNX Runtime."""
    model = build_history_model(template)
    onnx.checker.check_model(model, full_check=True)
    write_bytes(directory / HISTORY_ONNX_FILE, model.SerializeToString())
    session = open_onnx_session(directory / HISTORY_ONNX_FILE)
    episodes = sample_episodes(template)
    state = np.zeros((len(episodes.inputs), session.get_inputs()[-1].shape[1]), np.float32)
    step_features = []
    for inputs, actions in zip(episodes.inputs.swapaxes(0, 1), episodes.previous_actions.swapaxes(0, 1), strict=True):
        features, state = session.run(None, {"inputs": inputs, "executed_action": actions, "state": state})
        step_features.append(features)
    return verify_features(template, episodes, np.stack(step_features, axis=1), "onnxruntime")


def write_history_c(template: Template, directory: Path) -> Verification | None:
    """Write the history's C files beside `model.c`, and verify them. Returns None if there is no compiler."""
    codec = template.codec
    context = {
        "layout": HistoryLayout(template.history, codec),
        "input_names": template.input_names,
        "feature_names": template.feature_names,
        "option_counts": (len(codec.names),) if codec.is_discrete else codec.option_counts,
        "is_continuous": codec.is_continuous,
        "NO_COLUMN": NO_COLUMN,
    }
    for name, text in render_c_files(("history.h", "history.c", "history_example.c"), context).items():
        write_bytes(directory / name, text.encode())
    if not (compiler := find_c_compiler()):
        return None
    episodes = sample_episodes(template)
    is_first_step = np.zeros_like(episodes.actions[..., :1])
    is_first_step[:, 0] = 1
    rows = np.concatenate([is_first_step, episodes.inputs, episodes.previous_actions], axis=2)
    outputs = run_c_model([*compiler, "-O1"], directory, rows.reshape(-1, rows.shape[2]), HISTORY_PROGRAM_FILES)
    return verify_features(template, episodes, outputs[:, : len(template.feature_names)], "compiled C")
