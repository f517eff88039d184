"""A trained instruction reader, and its files in a checkpoint. torch is imported only when a sentence is read."""

from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.instructions import InstructionRefusedError, Reading
from lunar_pilot.data.checkpoints import WEIGHTS_FILE, check_weights
from lunar_pilot.data.files import VersionedRecord, compute_sha256, read_versioned_record, write_json
from lunar_pilot.data.hub import resolve_directory
from lunar_pilot.prompts.wordings.vocabulary import Vocabulary
from lunar_pilot.students.checkpoint import READER_METADATA_FILE, READER_WEIGHTS_FILE, write_weights
from lunar_pilot.students.reader.decoding import ReaderProbabilities, ReadingDecoder
from lunar_pilot.students.reader.inputs import mask_quantities
from lunar_pilot.students.reader.quantities import normalize_sentence

if TYPE_CHECKING:
    from lunar_pilot.students.reader.network import ReaderHead, SentenceEncoder

MAX_SENTENCE_LENGTH = 300  # characters. Training sentences are shorter, so the reading of a longer text is unreliable.
MAX_CACHED_READINGS = 4096


class ReaderMetadata(VersionedRecord, frozen=True):
    format: str = "lunar-pilot instruction reader"
    format_version: int = 1
    encoder: str  # a Hub id or a directory
    encoder_sha256: str  # of its weights, on which the head depends
    vocabulary: Vocabulary
    command: str  # that trained it


def has_reader(checkpoint_directory: Path) -> bool:
    return (checkpoint_directory / READER_METADATA_FILE).exists()


@cache
def resolve_encoder(name: str) -> tuple[Path, str]:
    """Return the directory of the encoder `name`, which is downloaded if necessary, and its weights' digest."""
    directory = resolve_directory(name)
    check_weights(directory / WEIGHTS_FILE)
    return directory, compute_sha256(directory / WEIGHTS_FILE)


def write_reader(checkpoint_directory: Path, metadata: ReaderMetadata, head: ReaderHead) -> None:
    weights = {name: values.numpy() for name, values in head.state_dict().items()}
    write_weights(checkpoint_directory / READER_WEIGHTS_FILE, weights)
    write_json(checkpoint_directory / READER_METADATA_FILE, metadata.model_dump(mode="json"))


class Reader:
    """Reads sentences with the reader in `checkpoint_directory`, and remembers each reading."""

    def __init__(self, checkpoint_directory: Path) -> None:
        self._directory = checkpoint_directory
        self._networks: tuple[SentenceEncoder, ReaderHead] | None = None
        self._readings: dict[str, Reading] = {}

    @cached_property
    def _files(self) -> tuple[ReaderMetadata, bytes]:
        """The metadata and the weights. Once read they are pickled too, since a remote worker has no such files."""
        check_weights(self._directory / READER_WEIGHTS_FILE)
        metadata = read_versioned_record(self._directory / READER_METADATA_FILE, ReaderMetadata)
        return metadata, (self._directory / READER_WEIGHTS_FILE).read_bytes()

    @property
    def metadata(self) -> ReaderMetadata:
        return self._files[0]

    def __getstate__(self) -> dict[str, Any]:
        """A worker process loads the networks itself, if it meets a new sentence."""
        return vars(self) | {"_networks": None}

    def load_networks(self) -> tuple[SentenceEncoder, ReaderHead]:
        """Load the encoder, which takes seconds and is downloaded on first use, and the head."""
        if self._networks is None:
            from safetensors.torch import load

            from lunar_pilot.students.reader.network import ReaderHead, load_encoder

            directory, digest = resolve_encoder(self.metadata.encoder)
            if digest != self.metadata.encoder_sha256:
                raise InputError(
                    f"the encoder {self.metadata.encoder} has changed since {self._directory} was trained:"
                    " run `lunar-pilot train-reader` again"
                )
            encoder = load_encoder(directory)
            head = ReaderHead(encoder.state_size, self.metadata.vocabulary).eval().requires_grad_(False)
            try:
                head.load_state_dict(load(self._files[1]))
            except RuntimeError:
                raise InputError(
                    f"{self._directory / READER_WEIGHTS_FILE} does not match {READER_METADATA_FILE}"
                ) from None
            self._networks = encoder, head
        return self._networks

    def read_instruction(self, text: str) -> Reading:
        """Interpret `text`, or raise InstructionRefusedError."""
        if text not in self._readings:
            if len(self._readings) >= MAX_CACHED_READINGS:
                self._readings.clear()
            self._readings[text] = self._compute_reading(text)
        return self._readings[text]

    def _compute_reading(self, text: str) -> Reading:
        if len(text) > MAX_SENTENCE_LENGTH:
            raise InstructionRefusedError(text, f"it has {len(text):,} characters, over {MAX_SENTENCE_LENGTH}")
        sentence = normalize_sentence(text)
        if not any(map(str.isalnum, sentence)):
            raise InstructionRefusedError(text, "it has no words")
        vocabulary = self.metadata.vocabulary
        masked = mask_quantities(sentence, vocabulary)
        encoder, head = self.load_networks()
        logits = head(encoder.encode_sentences([masked]))
        asked, excluded = logits.objectives[0].logsumexp(dim=0).sigmoid().numpy()
        roles, targets = (values.softmax(dim=1).numpy() for values in (logits.roles, logits.targets))
        probabilities = ReaderProbabilities(float(logits.relevance[0].sigmoid()), asked, excluded, roles, targets)
        return ReadingDecoder(vocabulary, text, sentence).decode_reading(masked.quantities, probabilities)
