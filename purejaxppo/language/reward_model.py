"""The second stage: a Bradley-Terry reward model, fitted to preferences."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from purejaxppo.config import checks
from purejaxppo.language import supervised
from purejaxppo.language.config import learning_rate_for
from purejaxppo.language.data import Row, Text, read_preferences, read_prompts
from purejaxppo.language.episodes import Episodes, has_ended, padded, whole_sequences
from purejaxppo.language.model import (
    Model,
    check_dtype,
    check_model,
    plain_key,
    read_decoder,
    respond,
)
from purejaxppo.language.models import decoder, files
from purejaxppo.language.models.layers import Weights
from purejaxppo.language.models.weights import write_decoder
from purejaxppo.language.retokenizing import check_fits, check_has_room, score_as_text
from purejaxppo.language.rewards import Corpus, Reward
from purejaxppo.language.supervised import encode_whole, shared_length
from purejaxppo.util.errors import blamed_on
from purejaxppo.util.storage import PathLike

OFFSET = "purejaxppo_score_offset"  # in config.json, as transformers' head has no bias
_CLASSES = {"gpt2": "GPT2", "llama": "Llama", "qwen2": "Qwen2"}
_REFERENCE_SAMPLES = 128


@struct.dataclass
class LanguageRewardModel(Reward):
    """A reward that `fit_reward_model` has fitted: a language model with a linear head at EOS.

    A response that was cut off is scored as if EOS came next. A policy with the same tokenizer is
    scored on the device, and any other through its text.

    Examples:
        >>> fitted.score(["The film was"], [" good"]).shape
        (1,)
    """

    backbone: Model
    head: Array
    offset: Array

    def __repr__(self) -> str:
        return f"<LanguageRewardModel on {self.backbone!r}>"

    def score(self, prompts: Any, responses: Sequence[str]) -> np.ndarray:
        """Return the score of each response to its prompt."""
        rows = read_prompts(prompts)
        if isinstance(responses, str) or len(responses) != len(rows):
            raise ValueError(f"responses must be a list with one for each of {len(rows)} prompts.")
        encoded = list(map(self._encode, [row.columns["prompt"] for row in rows], responses))
        for row, tokens in zip(rows, encoded, strict=True):
            check_fits(row.where, tokens, self.backbone.architecture.max_positions)
        return _score_sequences(self, encoded, batch_size=16)

    def save(self, folder: PathLike) -> Path:
        """Write a new folder for `load_reward_model`, and return its path.

        Transformers reads it as a sequence classifier, whose output differs by a constant.
        """
        model = self.backbone
        config = json.loads(model.config_json) | {
            "architectures": [
                f"{_CLASSES[model.architecture.model_type]}ForSequenceClassification"
            ],
            "id2label": {"0": "LABEL_0"},
            "label2id": {"LABEL_0": 0},
            OFFSET: float(self.offset),
        }
        if config.get("pad_token_id") in model.tokenizer.eos_ids:
            config["pad_token_id"] = None  # or transformers would score the token before EOS
        weights = {name: x for name, x in model.weights.items() if name != "lm_head.weight"}
        weights["score.weight"] = self.head[None]
        return write_decoder(folder, model.architecture, weights, config, model.tokenizer)

    def choices(self) -> str:
        return self.backbone.choices()

    def check(self, corpus: Corpus, response_length: int) -> None:
        limit = self.backbone.architecture.max_positions
        check_has_room(corpus, self._encode, response_length, limit)

    def score_episodes(self, episodes: Episodes, corpus: Corpus) -> Array:
        tokenizer, limit = self.backbone.tokenizer, self.backbone.architecture.max_positions
        length = episodes.prompt.shape[1] + episodes.response.shape[1]
        if tokenizer != corpus.tokenizer or length >= limit:
            encode = self.without_arrays()._encode
            return score_as_text(episodes, corpus, encode, _scores, self, limit)
        return _score_tokens(self, episodes)

    def _encode(self, prompt: Text, response: str) -> list[int]:
        if isinstance(prompt, str):
            return encode_whole(self.backbone.tokenizer, prompt + response)
        reply = {"role": "assistant", "content": response}
        return encode_whole(self.backbone.tokenizer, [*prompt, reply])


class _Pair(NamedTuple):
    chosen: list[int]
    rejected: list[int]
    prompt_length: int


def fit_reward_model(
    model: Model,
    preferences: Any,
    key: Array,
    *,
    held_out: float = 0.1,
    epochs: int = 1,
    batch_size: int = 8,
    learning_rate: float | None = None,
    lora_rank: int | None = 8,
    lora_targets: Sequence[str] | None = None,
    progress: bool = False,
) -> tuple[LanguageRewardModel, dict[str, Any]]:
    """Fit `P(chosen is better) = sigmoid(score(chosen) - score(rejected))`.

    The scores are then standardised, to a mean of 0 and a standard deviation of 1 on responses
    that `model` samples to the prompts. So `kl_coef` means the same for any fitted reward.

    Args:
        model: The `Model` that the reward starts from, which is usually the one that PPO tunes.
        preferences: A JSON Lines file, or a list of its rows. A row has `"prompt"`, `"chosen"` and
            `"rejected"`. Without `"prompt"`, the other two are whole texts that start alike.
        key: One random key.
        held_out: The fraction of the rows that is kept out of training.
        epochs: The number of passes over the data.
        batch_size: The number of rows in each gradient step.
        learning_rate: As for `finetune`.
        lora_rank: As in `Config`.
        lora_targets: As in `Config`.
        progress: Whether to show a bar with the loss.

    Returns:
        `(reward, metrics)`: the `LanguageRewardModel`, and a dict with each step's `loss` and the
        `held_out_accuracy`, which is NaN if no row is held out.

    Examples:
        >>> rows = [{"prompt": "The film was", "chosen": " good", "rejected": " bad"}] * 20
        >>> reward, metrics = language.fit_reward_model(model, rows, key)
        >>> metrics["held_out_accuracy"]
        1.0
    """
    check_model(model)
    pairs = [_encode_pair(model, row) for row in read_preferences(preferences)]
    split_key, init_key, order_key, sample_key = jax.random.split(plain_key(key), 4)
    order = np.asarray(jax.random.permutation(split_key, len(pairs)))
    count = int(checks.number(0, 1)("held_out", held_out) * len(pairs))
    if count == len(pairs):
        raise ValueError(f"held_out={held_out} leaves none of the {count} rows to train on.")

    def batch_of(indices: np.ndarray) -> tuple[np.ndarray, ...]:
        sequences = [x for index in indices for x in (pairs[index].chosen, pairs[index].rejected)]
        tokens, mask = padded(sequences, supervised.padded_length(sequences))
        return tokens.reshape(len(indices), 2, -1), mask.reshape(len(indices), 2, -1)

    start = supervised.trainable(model, lora_rank, lora_targets, init_key)
    (params, head), losses = supervised.descend(
        _preference_loss,
        (start, jnp.zeros(model.architecture.width, jnp.float32)),
        model,
        batch_of,
        order[count:],
        order_key,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate_for(learning_rate, lora_rank),
        progress=progress,
    )
    reward = LanguageRewardModel(model.with_params(params), head, jnp.float32(0))
    sampled = [pairs[index] for index in np.resize(order, _REFERENCE_SAMPLES)]
    reward = _standardised(reward, model, sampled, sample_key, 2 * batch_size)

    accuracy = float("nan")
    if count:
        both = [x for index in order[:count] for x in (pairs[index].chosen, pairs[index].rejected)]
        chosen, rejected = _score_sequences(reward, both, 2 * batch_size).reshape(-1, 2).T
        accuracy = float(np.mean(1 + np.sign(chosen - rejected)) / 2)
    return reward, {"loss": losses, "held_out_accuracy": accuracy}


def load_reward_model(
    source: PathLike, *, dtype: str = "float32", ignore: Collection[str] = ()
) -> LanguageRewardModel:
    """Load what `LanguageRewardModel.save` wrote.

    Args:
        source: A folder, or a name on the Hugging Face hub.
        dtype: As for `load`.
        ignore: As for `load`.

    Returns:
        The `LanguageRewardModel`.

    Examples:
        >>> language.load_reward_model(fitted.save("models/reward")).offset == fitted.offset
        Array(True, dtype=bool)
    """
    offset = files.read_config(source).get(OFFSET)
    if offset is None:
        raise ValueError(
            f"{source} was not written by a reward model's save, so how it reads a text is "
            "unknown. Use load_classifier for a BERT-style model, and text_reward for any other."
        )
    model = read_decoder(source, check_dtype("dtype", dtype), [OFFSET, *ignore], has_score=True)
    head = model.weights.pop("score.weight")[0].astype(jnp.float32)
    return LanguageRewardModel(model, head, jnp.float32(checks.finite(OFFSET, offset)))


def _encode_pair(model: Model, row: Row) -> _Pair:
    tokenizer, prompt = model.tokenizer, row.columns["prompt"]
    with blamed_on(row.where):
        chosen, rejected = (encode_whole(tokenizer, row.columns[x]) for x in ("chosen", "rejected"))
        supervised.check_length(max(chosen, rejected, key=len), model)
        if prompt is None and not isinstance(row.columns["chosen"], str):
            prompt = row.columns["chosen"][:-1]
        supervised.check_boundary(tokenizer, prompt, chosen)
        # With no prompt, it is whatever both texts start with, short of the EOS.
        start = rejected[:-1] if prompt is None else tokenizer.encode(prompt, for_reply=True)
    return _Pair(chosen, rejected, max(shared_length(chosen, start), 1))


def _last_states(model: Model, weights: Weights, tokens: Array, mask: Array) -> Array:
    hidden = decoder.hidden_states(model.architecture, weights, tokens, mask)
    last = jnp.argmax(mask * jnp.arange(mask.shape[1]), axis=1)
    return hidden[jnp.arange(len(hidden)), last]


@jax.jit
def _scores(reward: LanguageRewardModel, tokens: Array, mask: Array) -> Array:
    model = reward.backbone
    return _last_states(model, model.weights, tokens, mask) @ reward.head + reward.offset


def _score_tokens(reward: LanguageRewardModel, episodes: Episodes) -> Array:
    """Score episodes that have the reward model's own tokens."""
    eos_ids, (tokens, mask) = reward.backbone.tokenizer.eos_ids, whole_sequences(episodes)
    tokens = jnp.pad(tokens, [(0, 0), (0, 1)], constant_values=eos_ids[0])
    needs_eos = ~has_ended(episodes, eos_ids)[:, None]
    scores: Array = _scores(reward, tokens, jnp.concatenate([mask, needs_eos], axis=1))
    return scores


def _score_sequences(
    reward: LanguageRewardModel, sequences: Sequence[list[int]], batch_size: int
) -> np.ndarray:
    scores = []
    for start in range(0, len(sequences), batch_size):
        batch = list(sequences[start : start + batch_size])
        batch += batch[:1] * (min(batch_size, len(sequences)) - len(batch))
        scores.append(_scores(reward, *padded(batch, supervised.padded_length(batch))))
    return np.concatenate(scores)[: len(sequences)]


def _preference_loss(
    params: tuple[Weights, Array], model: Model, batch: Any, counts: Array
) -> Array:
    tokens, mask = (jax.lax.collapse(x, 0, 2) for x in batch)
    scores = _last_states(model, model.weights | params[0], tokens, mask) @ params[1]
    chosen, rejected = scores.reshape(-1, 2).T
    return -jnp.mean(jax.nn.log_sigmoid(chosen - rejected), where=counts)


def _standardised(
    reward: LanguageRewardModel, model: Model, pairs: Sequence[_Pair], key: Array, batch_size: int
) -> LanguageRewardModel:
    """Shift and scale the scores by those of the model's own responses to the pairs' prompts."""
    prompts, mask = padded([x.chosen[: x.prompt_length] for x in pairs], at_start=True)
    longest = max(max(len(x.chosen), len(x.rejected)) - x.prompt_length for x in pairs)
    length = max(min(longest, model.architecture.max_positions - prompts.shape[1] - 1), 1)
    scores = []
    for start in range(0, len(pairs), batch_size):
        rows = np.arange(start, start + batch_size) % len(pairs)
        batch_key = jax.random.fold_in(key, start)
        episodes = respond(model, prompts[rows], mask[rows], batch_key, length, 1.0)
        scores.append(_score_tokens(reward, episodes))
    mean, spread = np.mean(scores), np.std(scores)
    # A model that always says the same has no spread to scale by.
    scale = 1 / spread if spread > 1e-4 * max(abs(mean), 1e-6) else 1.0
    return LanguageRewardModel(reward.backbone, reward.head * scale, jnp.float32(-mean * scale))
