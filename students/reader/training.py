"""Training a reader's head on sentences that are generated from a task's wordings."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from lunar_pilot.core.progress import create_progress_bar
from lunar_pilot.prompts.wordings.labels import LabelledSentence, QuantityLabel, Role
from lunar_pilot.prompts.wordings.sampler import sample_training_sentences
from lunar_pilot.prompts.wordings.vocabulary import Vocabulary
from lunar_pilot.students.backends.torch.muon import BatchedMuon
from lunar_pilot.students.reader.inputs import MaskedSentence, mask_quantities
from lunar_pilot.students.reader.network import PADDING_LOGIT, EncodedSentence, ReaderHead, SentenceEncoder
from lunar_pilot.students.reader.quantities import convert_quantity, find_quantities
from lunar_pilot.students.training import compute_rate_factor

EPOCH_COUNT = 6
BATCH_SIZE = 48
BATCHES_PER_POOL = 12  # a pool of examples is sorted by length, which saves padding
PEAK_LEARNING_RATE = 4e-3
WEIGHT_DECAY = 0.1
RETRACTION_WEIGHT = 0.15  # of each token's auxiliary loss
OUTPUT_NAMES = ("relevance.", "token_scores.")  # the output layers, which use AdamW in place of Muon
NO_LABEL = -1
REMARK_LABEL = QuantityLabel(Role.REMARK)
ENCODING_CHUNK_SIZE = 2048  # sentences between updates of the progress bar


@dataclass(frozen=True)
class Example:
    sentence: EncodedSentence
    is_relevant: bool
    evidence: Tensor  # the tokens that may show each true objective label, shape (token_count, 2, objective_count)
    retractions: Tensor  # for each token 1 or 0, or NO_LABEL
    quantities: list[QuantityLabel]


def _build_example(
    label: LabelledSentence, masked: MaskedSentence, encoded: EncodedSentence, vocabulary: Vocabulary
) -> Example:
    names = vocabulary.objective_names
    opposites = {item.names[0]: (item.opposite,) for item in vocabulary.objectives if item.opposite}
    indices = np.array([masked.source_indices[offset] if offset >= 0 else -1 for offset in encoded.token_offsets])
    is_mentioned = np.full((len(indices), len(names)), label.mentions is None)
    retractions = np.full(len(indices), NO_LABEL if label.mentions is None or not label.is_relevant else 0)
    for span, objectives, is_retracted in label.mentions or ():
        is_inside = (span.start <= indices) & (indices < span.stop)
        retractions[is_inside] = is_retracted
        for name in opposites.get(objectives[0], objectives) if is_retracted and objectives else objectives:
            is_mentioned[is_inside, names.index(name)] = True
    is_true = np.array([[name in chosen for name in names] for chosen in (label.objectives, label.excluded)], bool)
    # A quantity that is part of a wording itself has no label.
    quantities = [
        next((value for index, value in label.quantities.items() if item.start <= index < item.end), REMARK_LABEL)
        for item in masked.quantities
    ]
    evidence = torch.from_numpy(is_mentioned[:, None] & is_true)
    return Example(encoded, label.is_relevant, evidence, torch.from_numpy(retractions), quantities)


def _is_valid(label: LabelledSentence, vocabulary: Vocabulary) -> bool:
    """A sentence that is to be refused for its unit must not have one that converts to a setpoint's."""
    unit = label.other_unit and find_quantities(f"1 {label.other_unit}")[0].unit
    return not unit or all(convert_quantity(1.0, unit, setpoint.unit) is None for setpoint in vocabulary.setpoints)


def build_examples(encoder: SentenceEncoder, vocabulary: Vocabulary, sentence_count: int, seed: int) -> list[Example]:
    """Generate `sentence_count` sentences, and encode each one once."""
    labels = sample_training_sentences(vocabulary, sentence_count, seed)
    # A sentence that was drawn several times is encoded once.
    counts = Counter(label.text for label in labels)
    unique_labels = {label.text: label for label in labels if _is_valid(label, vocabulary)}
    labels = sorted(unique_labels.values(), key=lambda label: len(label.text))
    examples: list[Example] = []
    with create_progress_bar("encoding", len(labels), "sentences") as progress_bar:
        for chunk in batched(labels, ENCODING_CHUNK_SIZE, strict=False):
            masked = [mask_quantities(label.text, vocabulary) for label in chunk]
            for label, sentence, encoded in zip(chunk, masked, encoder.encode_sentences(masked), strict=True):
                examples += [_build_example(label, sentence, encoded, vocabulary)] * counts[label.text]
            progress_bar.update(len(chunk))
    return examples


def _sample_batches(examples: Sequence[Example], rng: random.Random) -> list[tuple[Example, ...]]:
    batches = [
        batch
        for pool in batched(rng.sample(examples, len(examples)), BATCH_SIZE * BATCHES_PER_POOL, strict=False)
        for batch in batched(sorted(pool, key=lambda example: len(example.sentence.states)), BATCH_SIZE, strict=False)
    ]
    rng.shuffle(batches)
    return batches


def _compute_loss(head: ReaderHead, batch: Sequence[Example]) -> Tensor:
    logits = head([example.sentence for example in batch])
    is_relevant = torch.tensor([float(example.is_relevant) for example in batch])
    evidence = pad_sequence([example.evidence for example in batch], batch_first=True)
    # Some token of the phrase that names an objective must score it, and no other token may.
    inside_logits = logits.objectives.masked_fill(~evidence, PADDING_LOGIT).logsumexp(dim=1)[evidence.any(dim=1)]
    outside_logits = logits.objectives.masked_fill(evidence, PADDING_LOGIT).logsumexp(dim=1)
    retractions = pad_sequence([example.retractions for example in batch], batch_first=True, padding_value=NO_LABEL)
    has_label = retractions != NO_LABEL
    quantities = [label for example in batch for label in example.quantities]
    roles = torch.tensor([label.role for label in quantities], dtype=torch.int64)
    targets = torch.tensor([NO_LABEL if label.target is None else label.target for label in quantities]).long()
    binary_loss = partial(functional.binary_cross_entropy_with_logits, reduction="sum")
    class_loss = partial(functional.cross_entropy, reduction="sum", ignore_index=NO_LABEL)
    losses = (
        binary_loss(logits.relevance, is_relevant),
        functional.softplus(-inside_logits).sum() + functional.softplus(outside_logits).sum(),
        RETRACTION_WEIGHT * binary_loss(logits.retractions[has_label], retractions[has_label].float()),
        class_loss(logits.roles, roles) + class_loss(logits.targets, targets),
    )
    return torch.stack(losses).sum() / len(batch)


def train_head(examples: Sequence[Example], vocabulary: Vocabulary, seed: int) -> ReaderHead:
    """Train a head from random weights. torch's global generator is left as it was."""
    rng = random.Random(seed)
    batches = [batch for _ in range(EPOCH_COUNT) for batch in _sample_batches(examples, rng)]
    with torch.random.fork_rng(devices=[]), create_progress_bar("training", len(batches), "steps") as progress_bar:
        torch.manual_seed(seed)
        head = ReaderHead(examples[0].sentence.states.shape[1], vocabulary)
        matrices: list[Tensor] = [
            weight for name, weight in head.named_parameters() if weight.ndim == 2 and not name.startswith(OUTPUT_NAMES)
        ]
        other_weights = [weight for weight in head.parameters() if all(weight is not matrix for matrix in matrices)]
        optimizers = (
            BatchedMuon(matrices, WEIGHT_DECAY),
            torch.optim.AdamW(other_weights, weight_decay=WEIGHT_DECAY, fused=True),
        )
        for step_index, batch in enumerate(batches):
            head.zero_grad()
            _compute_loss(head, batch).backward()
            torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = PEAK_LEARNING_RATE * compute_rate_factor(step_index, len(batches), 1)
                optimizer.step()
            progress_bar.update()
    return head.eval()
