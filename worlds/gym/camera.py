"""Renders the small grayscale frame that a policy receives in pixel mode."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium.envs.box2d.lunar_lander import SCALE, VIEWPORT_H, VIEWPORT_W
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from lunar_pilot.worlds.gym.conditions import FRAME_SIZE

SUPERSAMPLING = 4  # makes a movement of less than one pixel visible
CANVAS_SIZE = FRAME_SIZE * SUPERSAMPLING
# Gymnasium's colors, as gray levels.
SKY_GRAY = 0
GROUND_GRAY = 255
LANDER_GRAY = 124
FLAG_GRAY = 181
FLAG_POLE_HEIGHT = 50 / SCALE  # m
FLAG_VERTICES = ((0, 0), (0, -10 / SCALE), (25 / SCALE, -5 / SCALE))  # m from the top of the pole


def _convert_to_pixels(points: Iterable[Any]) -> list[tuple[float, float]]:
    return [(x * SCALE / VIEWPORT_W * CANVAS_SIZE, (1 - y * SCALE / VIEWPORT_H) * CANVAS_SIZE) for x, y in points]


class Camera:
    """Draws Gymnasium's scene without the exhaust. Gymnasium's own renderer redraws 600 x 400 pixels per frame."""

    def __init__(self, env: Any) -> None:
        self._polygons = [(body, fixture.shape.vertices) for body in env.drawlist for fixture in body.fixtures]
        self._background = Image.new("L", (CANVAS_SIZE, CANVAS_SIZE), GROUND_GRAY)
        draw = ImageDraw.Draw(self._background)
        for polygon in env.sky_polys:
            draw.polygon(_convert_to_pixels(polygon), SKY_GRAY)
        pole_top = env.helipad_y + FLAG_POLE_HEIGHT
        for pole_x in (env.helipad_x1, env.helipad_x2):
            draw.line(_convert_to_pixels([(pole_x, env.helipad_y), (pole_x, pole_top)]), GROUND_GRAY)
            draw.polygon(_convert_to_pixels((pole_x + x, pole_top + y) for x, y in FLAG_VERTICES), FLAG_GRAY)

    def render_frame(self) -> NDArray[np.float32]:
        """Return the current frame with values in [0, 1], shape (FRAME_SIZE**2,)."""
        image = self._background.copy()
        draw = ImageDraw.Draw(image)
        for body, vertices in self._polygons:
            transform = body.transform
            draw.polygon(_convert_to_pixels(transform * vertex for vertex in vertices), LANDER_GRAY)
        return np.asarray(image.reduce(SUPERSAMPLING), dtype=np.float32).ravel() / np.float32(255)
