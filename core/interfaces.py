"""The roles in an episode. Each works on a batch of episodes."""

from collections.abc import Sequence
from typing import Any, Protocol

from lunar_pilot.core.records import (
    Actions,
    FeatureMap,
    Floats,
    Ints,
    ObservationBatch,
    PolicyOutput,
    ShieldOutput,
    Transition,
)


class VectorSimulator(Protocol):
    """Simulates the plant. No other role knows the faults."""

    def reset(self, configs: Sequence[Any], /) -> Floats:
        """Start one episode per configuration. Returns observations of shape (episode_count, observation_size)."""

    def step(self, env_indices: Ints, actions: Actions, /) -> Transition:
        """Advance the episodes `env_indices` by one step."""

    def get_episode_results(self) -> list[dict[str, Any]]:
        """Return each episode's columns of `flights.parquet`: `outcome`, `on_target` (its success) and any others."""


class EpisodeComponent(Protocol):
    """A part of a controller that may keep state through an episode. The defaults keep none."""

    def reset(self, contexts: Sequence[Any], /) -> None:
        """Discard all episode state, and start one episode per `EpisodeContext`."""
        return

    def update_contexts(self, contexts: Sequence[Any], /) -> None:
        """Continue the running episodes with `contexts`, after an instruction has changed the goal in some."""
        return

    def observe_transition(self, transition: Transition, /) -> None:
        """Update the state from the executed actions, which may differ from the proposed ones."""
        return


class Policy(EpisodeComponent, Protocol):
    """Selects actions. A teacher is a policy that is asked about states which another policy reached."""

    # A solver may have no answer for a state. A network with no answer is damaged.
    is_network: bool = False

    def select_actions(self, batch: ObservationBatch, /) -> PolicyOutput:
        """Select an action for each episode in `batch`."""


class FeatureExtractor(EpisodeComponent, Protocol):
    def extract_features(self, batch: ObservationBatch, /) -> FeatureMap:
        """Compute the named quantities that prompts can use, from observations and the episode context alone."""


class Shield(EpisodeComponent, Protocol):
    requires_teacher: bool = True

    def filter_actions(
        self, batch: ObservationBatch, policy_output: PolicyOutput, teacher_output: PolicyOutput | None, /
    ) -> ShieldOutput:
        """Accept or replace each proposed action. `teacher_output` is for the same `batch`."""
