"""A pretrained text classifier as the reward."""

from collections.abc import Collection, Sequence

import jax
import numpy as np
from flax import struct
from jax import Array

from purejaxppo.language.data import Text, as_plain_text
from purejaxppo.language.episodes import Episodes, padded
from purejaxppo.language.model import check_dtype, read_tokenizer
from purejaxppo.language.models import encoder, files
from purejaxppo.language.models.architectures import Architecture, read_architecture
from purejaxppo.language.models.layers import Weights
from purejaxppo.language.models.tokenizer import Tokenizer
from purejaxppo.language.models.weights import read_weights
from purejaxppo.language.retokenizing import check_fits, check_has_room, score_as_text
from purejaxppo.language.rewards import Corpus, Reward
from purejaxppo.util.errors import blamed_on, unknown_name
from purejaxppo.util.storage import PathLike


@struct.dataclass
class Classifier(Reward):
    weights: Weights
    architecture: Architecture = struct.field(pytree_node=False)
    tokenizer: Tokenizer = struct.field(pytree_node=False)
    label: int | None = struct.field(pytree_node=False)  # None for a model with one raw output
    is_multi_label: bool = struct.field(pytree_node=False)
    with_prompt: bool = struct.field(pytree_node=False)

    def __repr__(self) -> str:
        return f"<Classifier: {self.architecture.model_type}, label {self.label}>"

    def score(self, texts: Sequence[str]) -> np.ndarray:
        """Return the score of each text."""
        if isinstance(texts, str):
            raise ValueError("score takes a list of texts, not one string.")
        encoded = [self.tokenizer.encode(text) for text in texts]
        for index, tokens in enumerate(encoded):
            check_fits(f"texts[{index}]", tokens, self.architecture.max_positions)
        return np.asarray(_scores(self, *padded(encoded)))

    def choices(self) -> str:
        return f"label {self.label}, with_prompt {self.with_prompt}, {self.tokenizer.digest}"

    def check(self, corpus: Corpus, response_length: int) -> None:
        check_has_room(corpus, self._encode, response_length, self.architecture.max_positions)

    def score_episodes(self, episodes: Episodes, corpus: Corpus) -> Array:
        encode, limit = self.without_arrays()._encode, self.architecture.max_positions
        return score_as_text(episodes, corpus, encode, _scores, self, limit)

    def _encode(self, prompt: Text, response: str) -> list[int]:
        start = as_plain_text(prompt) if self.with_prompt else ""
        return self.tokenizer.encode(start + response)


@jax.jit
def _scores(classifier: Classifier, tokens: Array, mask: Array) -> Array:
    logits = encoder.class_logits(classifier.architecture, classifier.weights, tokens, mask)
    if classifier.label is None:
        return logits[:, 0]
    squash = jax.nn.sigmoid if classifier.is_multi_label else jax.nn.softmax
    return squash(logits)[:, classifier.label]


def load_classifier(
    source: PathLike,
    label: str | None = None,
    *,
    with_prompt: bool = True,
    dtype: str = "float32",
    ignore: Collection[str] = (),
) -> Classifier:
    """Load a BERT, RoBERTa or DistilBERT sequence classifier as a reward.

    Args:
        source: A folder, or a name on the Hugging Face hub.
        label: The name of the class whose probability is the score. A model with one output takes
            no label, and its score is that output.
        with_prompt: Whether it reads the prompt followed by the response, or the response alone.
        dtype: As for `load`.
        ignore: As for `load`.

    Returns:
        The reward, to pass to `train`. Its `score(texts)` gives the score of each string.

    Examples:
        >>> language.load_classifier("models/sentiment", "POSITIVE").score(["good film"]).shape
        (1,)
    """
    config = files.read_config(source)
    with blamed_on(source):
        architecture = read_architecture(config, encoder.LAYOUTS, ignore)
        names = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
        labels = {str(name): int(index) for index, name in names.items()}
        if len(labels) == 1 and label is not None:
            raise ValueError("it has one output, which is the score, so it takes no label.")
        if len(labels) > 1 and label is None:
            raise ValueError(f"say which label to reward: {', '.join(labels)}.")
        if label is not None and label not in labels:
            raise unknown_name("label", label, labels)
    folder = files.find(source)
    shapes = encoder.shapes(architecture, len(names), config.get("type_vocab_size", 2))
    with blamed_on(source):
        return Classifier(
            read_weights(folder, architecture, shapes, check_dtype("dtype", dtype)),
            architecture,
            read_tokenizer(folder, config, architecture),
            label=None if label is None else labels[label],
            is_multi_label=config.get("problem_type") == "multi_label_classification",
            with_prompt=with_prompt,
        )
