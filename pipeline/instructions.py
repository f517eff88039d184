"""From the options --instruction and --instruction-at to the episodes that carry them."""

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.instructions import describe_values
from lunar_pilot.core.progress import log_info
from lunar_pilot.pipeline.episodes import Distributions
from lunar_pilot.pipeline.option_parsers import parse_times
from lunar_pilot.pipeline.options import ShieldEvalOptions
from lunar_pilot.runtime.loading import ControllerSetup
from lunar_pilot.tasks.instructions import MAX_INSTRUCTION_COUNT, GivenInstruction

SENTENCE_SEPARATOR = "|"


def _read_instructions(setup: ControllerSetup, text: str, times_text: str | None) -> list[GivenInstruction]:
    if (tracker := setup.controller.instruction_tracker) is None:
        raise InputError(f"--instruction: {setup.task.name} takes none; that needs arcade, or a Plant with `wordings`")
    sentences = [sentence.strip() for sentence in text.split(SENTENCE_SEPARATOR)]
    times = parse_times(times_text or "0")
    if not len(times) == len(sentences) <= MAX_INSTRUCTION_COUNT:
        raise InputError(
            f"--instruction-at needs one time for each of the {len(sentences)} sentences that {SENTENCE_SEPARATOR}"
            f" separates in --instruction, which may have up to {MAX_INSTRUCTION_COUNT}"
        )
    if times[-1] and times[-1] >= (time_limit := setup.task.environment.time_limit):
        raise InputError(f"instruction_at: an episode ends by {time_limit:g} s, so {times[-1]:g} s never comes")
    return [
        GivenInstruction(text=sentence, at=at, reading=tracker.read_instruction(sentence))
        for sentence, at in zip(sentences, times, strict=True)
    ]


def apply_instruction_options(
    setup: ControllerSetup, options: ShieldEvalOptions, distributions: Distributions
) -> tuple[Distributions, int | None]:
    """Give every episode the sentences of --instruction, each read once. A refused one raises InputError.

    Returns:
        The distributions, and the one target with which the episodes start, or None for each target.
    """
    if not options.instruction:
        if options.instruction_at:
            raise InputError("--instruction-at needs --instruction")
        return distributions, options.pad
    instructions = _read_instructions(setup, str(options.instruction), options.instruction_at)
    assert setup.task.instructions
    distribution = next(iter(distributions.values()))
    context = distribution.sample_config(0, distribution.pads[0], "").create_context()
    target = options.pad
    for index, instruction in enumerate(instructions):
        values = instruction.resolve_values(setup.task.instructions.binding, context).values
        log_info(f"At {instruction.at:g} s, {instruction.text!r} is read as {describe_values(values)}.")
        if instruction.at == 0 and "pad" in values and options.pad is None:
            target = int(values["pad"])
        elif instruction.at == 0 and options.pad is not None:
            instructions[index] = instruction.model_copy(update={"values": {"pad": options.pad}})
    update = {"instructions": tuple(instructions)}
    return {label: value.model_copy(update=update) for label, value in distributions.items()}, target
