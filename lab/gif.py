"""One lander episode as an animated GIF."""

import io
import math
import textwrap
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from lunar_pilot.core.records import Floats
from lunar_pilot.lab.frames import POSE_COLUMNS
from lunar_pilot.lab.pages import LANDER_OUTLINE
from lunar_pilot.lab.replay import ReplayEpisode
from lunar_pilot.tasks.rendering import RenderConfig, TaskDescription

# Lengths are in pixels.
WIDTH = 800
HEIGHT = 400
PANEL_WIDTH = 270
SCENE_WIDTH = WIDTH - PANEL_WIDTH
MIN_LANDER_SIZE = 9
SUPERSAMPLING_FACTOR = 2
STAR_COUNT = 50

TARGET_SECONDS = 12
FRAME_MS = 80
LAST_FRAME_MS = 2000
PALETTE_SIZE = 64

SKY = "#0b1020"
CARD = "#141b31"
ROCK = "#252d45"
RIM = "#56618a"
INK = "#e9edf7"
SOFT = "#98a3c2"
BLUE = "#6cb6ff"
GOLD = "#ffc857"
RED = "#ff7a70"
GREEN = "#6fe0a8"


class _Canvas:
    """A supersampled image, drawn on in output pixels."""

    def __init__(self) -> None:
        self.image = Image.new("RGB", (WIDTH * SUPERSAMPLING_FACTOR, HEIGHT * SUPERSAMPLING_FACTOR), SKY)
        self._draw = ImageDraw.Draw(self.image)

    @staticmethod
    def _scale_points(points: ArrayLike) -> list[float]:
        return list((np.array(points) * SUPERSAMPLING_FACTOR).ravel().tolist())

    def draw_line(self, points: Any, color: str, width: float = 1.5) -> None:
        self._draw.line(self._scale_points(points), color, round(width * SUPERSAMPLING_FACTOR), "curve")

    def fill_polygon(self, points: Any, color: str) -> None:
        self._draw.polygon(self._scale_points(points), color)

    def fill_rectangle(self, x: float, y: float, width: float, height: float, color: str) -> None:
        self.fill_polygon([(x, y), (x + width, y), (x + width, y + height), (x, y + height)], color)

    def draw_text(self, x: float, y: float, text: str, color: str = INK, font_size: int = 13) -> None:
        font = ImageFont.load_default(font_size * SUPERSAMPLING_FACTOR)
        self._draw.text((x * SUPERSAMPLING_FACTOR, y * SUPERSAMPLING_FACTOR), text, color, font)


def _draw_lander(canvas: _Canvas, center: Floats, tilt_degrees: float, size: float, throttle: float) -> None:
    cos = math.cos(math.radians(tilt_degrees))
    sin = math.sin(math.radians(tilt_degrees))

    def transform_points(points: ArrayLike) -> Any:
        return center + size * np.array(points) @ [[cos, sin], [sin, -cos]]

    if throttle:
        canvas.fill_polygon(transform_points([(-0.28, -0.5), (0.28, -0.5), (0, -0.7 - 1.7 * throttle)]), GOLD)
    for leg in LANDER_OUTLINE["legs"]:
        canvas.draw_line(transform_points(leg), SOFT)
    canvas.fill_polygon(transform_points(LANDER_OUTLINE["hull"]), INK)
    canvas.fill_polygon(transform_points(LANDER_OUTLINE["window"]), BLUE)


def _draw_scene(canvas: _Canvas, render: RenderConfig, episode: ReplayEpisode, poses: Floats, step_index: int) -> None:
    scene = episode["scene"]
    assert scene
    position = poses[step_index, :2]
    pad_left, pad_right, pad_height = scene["pads"][scene["target"]]
    pad_center = np.array([(pad_left + pad_right) / 2, pad_height])
    scale = min(np.array([SCENE_WIDTH, HEIGHT]) / (1.25 * np.abs(position - pad_center) + 16 * render.size))
    camera_center = (position + pad_center) / 2 + (0, 2 * render.size)

    def to_pixels(points: ArrayLike) -> Any:
        return (np.array(points) - camera_center) * (scale, -scale) + (SCENE_WIDTH / 2, HEIGHT / 2)

    for x, y in np.random.default_rng(0).random((STAR_COUNT, 2)) * (SCENE_WIDTH, HEIGHT):
        canvas.fill_rectangle(x, y, 0.6, 0.6, SOFT)
    ground = to_pixels(scene["ground"])
    ground = np.vstack([(min(0, ground[0, 0]), ground[0, 1]), ground, (max(WIDTH, ground[-1, 0]), ground[-1, 1])])
    canvas.fill_polygon([*ground, (ground[-1, 0], HEIGHT), (ground[0, 0], HEIGHT)], ROCK)
    canvas.draw_line(ground, RIM)
    for pad_index, (left, right, height) in enumerate(scene["pads"]):
        color = GREEN if pad_index == scene["target"] else SOFT
        canvas.draw_line(to_pixels([(left, height), (right, height)]), color, 4)

    trail = to_pixels(poses[: step_index + 1, :2] + (0, render.size))
    canvas.draw_line(trail, BLUE)
    strengths = np.array([values for name, values in episode["steps"].items() if name.startswith("strength:")])
    if len(faulty_steps := np.flatnonzero((strengths[:, :step_index] < 100).any(axis=0))):
        fault_position = trail[faulty_steps[0]]
        canvas.fill_polygon(fault_position + np.array([(-6, -5), (6, -5), (0, 6)]), RED)
        canvas.draw_text(fault_position[0] + 10, fault_position[1] - 8, "fault", RED)
    has_ended = step_index == len(poses) - 1
    throttle = 0 if has_ended else render.flames[episode["steps"]["executed"][step_index]][1]
    _draw_lander(canvas, trail[-1], poses[step_index, 2], max(MIN_LANDER_SIZE, render.size * scale), throttle)


def _draw_panel(
    canvas: _Canvas, task: TaskDescription, episode: ReplayEpisode, policy_name: str, step_index: int
) -> None:
    step = {name: values[step_index] for name, values in episode["steps"].items()}
    left = SCENE_WIDTH + 16
    bar_width = PANEL_WIDTH - 32
    canvas.fill_rectangle(SCENE_WIDTH, 0, PANEL_WIDTH, HEIGHT, CARD)
    unshielded_label = "no shield" if episode["extra_inputs"] else "alone"
    shield_label = unshielded_label if episode["shield"] == "off" else f"{episode['shield']} shield"
    canvas.draw_text(left, 12, f"{policy_name[:16]}, {shield_label}", font_size=17)
    for y, label, percent, color in (
        (44, "True thrust", step["strength:engine"], RED),
        (72, "Estimated", step["feature:engine"], BLUE),
    ):
        canvas.draw_text(left, y, f"{label} {percent:.0f}%", SOFT, 12)
        canvas.fill_rectangle(left, y + 16, bar_width * min(percent, 100) / 100, 4, color)
    prompt_lines = textwrap.wrap(step.get("prompt", "It reads no prompt."), 44)[:7]
    canvas.draw_text(left, 104, "\n".join(prompt_lines), INK, 11)
    for action, name in enumerate(task.action_names):
        y = 228 + 18 * action
        is_executed = action == step["executed"]
        probability = (step["probabilities"][action] or 0) / 100 if "probabilities" in step else float(is_executed)
        canvas.draw_text(left, y, f"{name} <" if is_executed else name, GOLD if is_executed else SOFT, 12)
        canvas.fill_rectangle(left + 84, y + 4, max(1, (bar_width - 84) * probability), 8, GOLD if is_executed else RIM)


def render_gif(task: TaskDescription, episode: ReplayEpisode, policy_name: str) -> bytes:
    """Return a GIF of `episode`, sped up to last about TARGET_SECONDS. `task` must have a scene."""
    assert task.render
    assert episode["final_state"]
    poses = np.column_stack([[*episode["steps"][name], episode["final_state"][name]] for name in POSE_COLUMNS])
    step_count = len(poses) - 1
    frame_seconds = FRAME_MS / 1000
    stride = max(math.ceil(frame_seconds / task.step_seconds), round(step_count * frame_seconds / TARGET_SECONDS))
    speed = stride * task.step_seconds / frame_seconds
    images = []
    for step_index in [*range(0, step_count, stride), step_count]:
        canvas = _Canvas()
        _draw_scene(canvas, task.render, episode, poses, step_index)
        _draw_panel(canvas, task, episode, policy_name, min(step_index, step_count - 1))
        canvas.draw_text(14, 12, f"{step_index * task.step_seconds:.0f} s, at {speed:g} times real speed", SOFT)
        if step_index == step_count:
            canvas.draw_text(14, 34, episode["outcome"].capitalize(), GREEN if episode["succeeded"] else RED, 24)
        images.append(canvas.image.reduce(SUPERSAMPLING_FACTOR))
    palette = images[-1].quantize(PALETTE_SIZE, Image.Quantize.FASTOCTREE)
    first_image, *later_images = (image.quantize(palette=palette, dither=Image.Dither.NONE) for image in images)
    durations = [FRAME_MS] * len(later_images) + [LAST_FRAME_MS]
    buffer = io.BytesIO()
    first_image.save(buffer, "GIF", save_all=True, append_images=later_images, duration=durations, loop=0)
    return buffer.getvalue()
