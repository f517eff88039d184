"""Random history definitions, and their values computed directly from a whole episode."""

from hypothesis import strategies

from lunar_pilot.core.actions import DiscreteCodec
from lunar_pilot.prompts.history import HistoryFeature

CODEC = DiscreteCodec(("off", "low", "high"))
# One of each kind, for the fields `height`, `speed` and `delay`.
HISTORY = {
    "older_action": HistoryFeature(action="action", lag=2, initial=1),
    "older_height": HistoryFeature(field="height", lag=3),
    "mean_speed": HistoryFeature(field="speed", lag=0, window=4),
    "older_change": HistoryFeature(change="height", lag=2),
    "low_response": HistoryFeature(change="speed", after=("low",), window=3, delay=1),
    "on_response": HistoryFeature(
        change="speed", after=("low", "high"), window=5, initial=0.5, delay=2, delay_field="delay"
    ),
}


@strategies.composite
def sample_history_feature(draw):
    source = draw(strategies.sampled_from([{"field": "height"}, {"change": "speed"}, {"action": "action"}]))
    after = tuple(draw(strategies.lists(strategies.sampled_from(CODEC.names), max_size=2)))
    delay = draw(strategies.integers(0, 2)) if after else 0
    return HistoryFeature(
        **source,
        after=after,
        delay=delay,
        delay_field=draw(strategies.sampled_from([None, "delay"])) if delay else None,
        lag=draw(strategies.integers(0 if "field" in source and not after else 1, 3)),
        window=1 if "action" in source else draw(strategies.integers(1, 4)),
        initial=draw(strategies.sampled_from([None, 2.0])),
    )


def compute_expected_value(feature, fields, actions, step_index):
    """Return `feature` at `step_index`, given one episode's `fields` by name and its executed `actions`."""
    delay = min(feature.delay, int(fields["delay"][0])) if feature.delay_field else feature.delay
    series = actions if feature.action else fields[feature.field or feature.change]
    samples = [
        series[index + 1] - series[index] if feature.change else series[index]
        for index in range(delay, step_index - feature.lag + 1)
        if not feature.after or CODEC.names[actions[index - delay]] in feature.after
    ]
    if feature.initial is not None:
        value = feature.initial
    elif samples:
        value = sum(samples[: feature.window]) / len(samples[: feature.window])
        samples = samples[feature.window :]
    else:
        return series[0] if feature.field else 0.0
    for sample in samples:
        value += (sample - value) / feature.window
    return value
