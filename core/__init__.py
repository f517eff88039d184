"""Interfaces, records and the rollout loop. Nothing here is specific to a lander."""

import os

# Libraries read these once, on import. Every other subpackage imports this one, and worker processes inherit them.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
