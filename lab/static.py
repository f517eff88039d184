"""The lab with no server. The arcade world and its MPC are written again in JavaScript; this gives their numbers."""

from collections.abc import Mapping
from typing import Any

from lunar_pilot.lab.live import CatalogEntry
from lunar_pilot.lab.pages import render_page
from lunar_pilot.lab.static_student import serialize_student
from lunar_pilot.students.checkpoint import Checkpoint
from lunar_pilot.tasks.rendering import Scene
from lunar_pilot.teachers import beam
from lunar_pilot.teachers.arcade import cost, estimator, features, guidance, model
from lunar_pilot.teachers.arcade.mpc import MPC_CONFIGS
from lunar_pilot.worlds.arcade import physics

POLICY_NAMES = ("mpc", "keyboard")
SHIELD_NAMES = ("off", "disagree")
SPACE_CARD = """---
title: The landing lab
sdk: static
license: mit
---

Fly a lunar lander through a hidden engine fault, or watch a student or adaptive MPC do it.
Made with `lunar-pilot lab --static`.
"""


def collect_constants() -> dict[str, Any]:
    """Return the numbers that web/arcade.js and web/mpc.js read as `C.NAME`."""
    module_constants = {
        name: value
        for module in (beam, estimator, features, guidance, model, cost, physics)
        for name, value in vars(module).items()
        if name.isupper() and isinstance(value, int | float | tuple)
    }
    mpc_config = MPC_CONFIGS["mpc"]
    return module_constants | {
        "OBJECTIVE_PARAMETERS": cost.OBJECTIVE_PARAMETERS.tolist(),
        "HORIZON": mpc_config.horizon,
        "BEAM": mpc_config.beam,
    }


def render_static_page(
    catalog_entry: CatalogEntry, scenes: Mapping[str, Scene], students: Mapping[str, Checkpoint]
) -> str:
    """Return the page's HTML.

    Args:
        catalog_entry: The live lab's entry for `arcade`.
        scenes: Its maps, by name.
        students: The checkpoints to export into the page, by their names in `catalog_entry`.
    """
    policy_names = (*students, *POLICY_NAMES)
    static_entry: CatalogEntry = {
        **catalog_entry,
        "policies": [policy for policy in catalog_entry["policies"] if policy["name"] in policy_names],
        "shields": [shield for shield in catalog_entry["shields"] if shield["name"] in SHIELD_NAMES],
        "maps": list(scenes),
        "seeded_maps": [],
        "instructed_policies": [],  # the sentence encoder is too large for the page
    }
    maps = {name: scene.to_json() for name, scene in scenes.items()}
    page_data = {
        "catalog": [static_entry],
        "constants": collect_constants(),
        "maps": maps,
        "students": {name: serialize_student(checkpoint) for name, checkpoint in students.items()},
    }
    return render_page("local.js", "The landing lab", page_data)
