"""The target pad and the terrain on the route to it, as the conservative planner and the features use them."""

from collections.abc import Sequence

import numpy as np

from lunar_pilot.core.jit import compile_inline, compile_kernel
from lunar_pilot.core.records import Floats
from lunar_pilot.worlds.arcade.physics import get_max_terrain_height
from lunar_pilot.worlds.arcade.simulator import ArcadeEpisodeContext

LATERAL_DECELERATION = 0.5  # m/s^2 that a x0.4 engine can deliver sideways while hovering
# Columns of a target: the properties `centre`, `tolerance` and `height` of its Pad.
PAD_CENTRE, PAD_TOLERANCE, PAD_HEIGHT = range(3)


def stack_targets(contexts: Sequence[ArcadeEpisodeContext]) -> Floats:
    """Return the target pad of each context, shape (len(contexts), 3)."""
    return np.array([(context.target.centre, context.target.tolerance, context.target.height) for context in contexts])


@compile_inline
def compute_stop_x(x: float, vx: float) -> float:
    """Return the x at which braking at LATERAL_DECELERATION ends."""
    return x + vx * abs(vx) / (2 * LATERAL_DECELERATION)


@compile_kernel
def compute_route_height(segments: Floats, pad_centre: float, x: float, vx: float) -> float:
    """Return the maximum terrain height between the lander, the end of its braking distance, and the pad.

    Args:
        segments: Terrain segments, shape (segment_count, 4).
        pad_centre: The target pad's x.
        x: The lander's x.
        vx: The lander's horizontal velocity.
    """
    stop_x = compute_stop_x(x, vx)
    return get_max_terrain_height(segments, min(x, stop_x, pad_centre), max(x, stop_x, pad_centre))
