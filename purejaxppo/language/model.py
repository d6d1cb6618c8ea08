"""A pretrained language model: loading it, generating with it and saving it."""

import json
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from purejaxppo.config import checks
from purejaxppo.language.config import as_chat
from purejaxppo.language.data import read_prompts
from purejaxppo.language.episodes import Episodes, encode_prompts, response_texts
from purejaxppo.language.models import adapters, decoder, files, generation, vocabulary
from purejaxppo.language.models.architectures import Architecture, read_architecture
from purejaxppo.language.models.layers import Weights
from purejaxppo.language.models.tokenizer import Tokenizer
from purejaxppo.language.models.weights import DEVICES, read_weights, write_decoder
from purejaxppo.scaling.devices import take_devices
from purejaxppo.util.errors import blamed_on
from purejaxppo.util.keys import as_key
from purejaxppo.util.storage import PathLike
from purejaxppo.util.summaries import count_in

check_dtype = checks.choice("float32", "bfloat16")


@struct.dataclass
class Model:
    """A language model with its tokenizer. It is a pytree, whose arrays are its `weights`.

    Examples:
        >>> len(model.generate(["The film was", "It"], key, max_tokens=4))
        2
    """

    weights: Weights
    architecture: Architecture = struct.field(pytree_node=False)
    tokenizer: Tokenizer = struct.field(pytree_node=False)
    config_json: str = struct.field(pytree_node=False)
    mesh: Mesh | None = struct.field(pytree_node=False, default=None)

    def __repr__(self) -> str:
        return f"<Model: {self.architecture.model_type}, {count_in(self.weights):,} weights>"

    def choices(self) -> str:
        # What decides the outputs besides the weights. Its digest is stored, so it must not change.
        return self.config_json + self.tokenizer.digest

    def generate(
        self,
        prompts: Any,
        key: Array,
        max_tokens: int = 16,
        *,
        temperature: float = 1.0,
        chat: bool = False,
        batch_size: int = 32,
    ) -> list[str]:
        """Return a response to each prompt, without the prompt and without EOS.

        Args:
            prompts: As in `Config`.
            key: One random key.
            max_tokens: Where a response is cut off if it hasn't ended.
            temperature: What the logits are divided by. At 0, each token is the likeliest.
            chat: Whether to send each prompt that is a string as a user's message.
            batch_size: How many prompts to continue at once.
        """
        max_tokens = checks.count("max_tokens", max_tokens)
        scale = checks.number(0)("temperature", temperature) or None
        rows = as_chat(read_prompts(prompts)) if chat else read_prompts(prompts)
        table = encode_prompts(rows, self.tokenizer, self.architecture.max_positions, max_tokens)
        size, texts = min(checks.count("batch_size", batch_size), len(rows)), []
        for start in range(0, len(rows), size):
            index = np.minimum(np.arange(start, start + size), len(rows) - 1)
            batch_key = jax.random.fold_in(plain_key(key), start)
            batch = respond(self, *(x[index] for x in table), batch_key, max_tokens, scale)
            texts += response_texts(batch, self.tokenizer)
        return texts[: len(rows)]

    def encode(self, text: Any) -> list[int]:
        """Return the tokens of a prompt: a string, or a list of messages for the chat template."""
        return self.tokenizer.encode(read_prompts([text])[0].columns["prompt"], for_reply=True)

    def decode(self, tokens: Any) -> Any:
        """Return the text of `[length]` tokens, or nested lists of texts for more axes.

        Negative tokens, which pad `metrics["responses"]`, and special tokens are left out.
        """
        tokens = np.asarray(tokens)
        if tokens.ndim > 1:
            return [self.decode(row) for row in tokens]
        return self.tokenizer.decode(tokens[tokens >= 0].tolist())

    def logits(self, tokens: Any, mask: Any = None) -> Array:
        """Return the next token's logits after each of `[batch, time]` tokens.

        `mask` is False for padding, which may be anywhere and takes no position.
        """
        tokens = jnp.asarray(tokens)
        mask = jnp.ones(tokens.shape, bool) if mask is None else jnp.asarray(mask, bool)
        if tokens.ndim != 2 or tokens.shape[1] > self.architecture.max_positions:
            raise ValueError(
                f"tokens must be [batch, time], with a time of {self.architecture.max_positions} "
                f"at most, but their shape is {tokens.shape}."
            )
        hidden = decoder.hidden_states(self.architecture, self.weights, tokens, mask)
        return vocabulary.logits(hidden, decoder.output_embeddings(self.architecture, self.weights))

    def with_state(self, state: Any) -> "Model":
        """Return the tuned model, from the `state` of one agent that started as this model."""
        if jnp.ndim(state.updates):
            raise ValueError(
                f"This state holds {jnp.size(state.updates)} agents. Pick one with "
                "jax.tree.map(lambda x: x[0], state)."
            )
        if not jnp.allclose(state.fingerprint, fingerprint(self.weights), rtol=1e-5, atol=0):
            raise ValueError(
                "This state was trained from another model. Call with_state on the model that was "
                "given to train."
            )
        return self.with_params(state.params["policy"])

    def with_params(self, params: Weights) -> "Model":
        if not all(jnp.isfinite(x).all() for x in params.values()):
            raise ValueError(
                "Training has made the weights NaN or infinite. Use a lower learning_rate, and a "
                "temperature above 0."
            )
        return self.replace(weights=adapters.merged(self.weights, params))  # type: ignore[attr-defined]

    def save(self, folder: PathLike) -> Path:
        """Write a new folder that `load` and transformers both read, and return its path."""
        config = json.loads(self.config_json)
        return write_decoder(folder, self.architecture, self.weights, config, self.tokenizer)

    def shard_batch(self, batch: Any) -> Any:
        # Split the first axis of every array between the devices, if there are several.
        if self.mesh is None or len(jax.tree.leaves(batch)[0]) % self.mesh.size:
            return batch
        sharding = NamedSharding(self.mesh, PartitionSpec(DEVICES))
        return jax.lax.with_sharding_constraint(batch, sharding)


def load(
    source: PathLike, *, dtype: str = "float32", devices: int = 1, ignore: Collection[str] = ()
) -> Model:
    """Load GPT-2, Llama, SmolLM2 or Qwen2 from safetensors, without running any code of theirs.

    Args:
        source: A folder, or a name on the Hugging Face hub.
        dtype: `"float32"` or `"bfloat16"`, for the matrices and their products, whatever the file
            has. What is trained is always float32.
        devices: How many devices to split each matrix between. Training then splits the batch too.
        ignore: Keys of `config.json` that we don't know, and that you know to have no effect.

    Returns:
        The `Model`.

    Examples:
        >>> language.load("models/small", dtype="bfloat16").weights["wte.weight"].dtype
        dtype(bfloat16)
    """
    dtype, mesh = check_dtype("dtype", dtype), None
    if checks.devices("devices", devices) > 1:
        mesh = Mesh(take_devices(devices, 1).mesh.devices.ravel(), (DEVICES,))
    return read_decoder(source, dtype, ignore, mesh)


def read_decoder(
    source: PathLike,
    dtype: str,
    ignore: Collection[str],
    mesh: Mesh | None = None,
    has_score: bool = False,
) -> Model:
    """Read a language model, or one that `has_score`, a reward model's head, for its logits."""
    config = files.read_config(source)
    with blamed_on(source):
        architecture = read_architecture(config, decoder.FAMILIES, ignore)
    folder, shapes = files.find(source), decoder.shapes(architecture)
    if has_score:
        shapes.pop("lm_head.weight", None)
        shapes["score.weight"] = (1, architecture.width)
    with blamed_on(source):
        tokenizer = read_tokenizer(folder, config, architecture)
        weights = read_weights(folder, architecture, shapes, dtype, mesh)
    kept = {key: value for key, value in config.items() if key not in ignore}
    return Model(weights, architecture, tokenizer, json.dumps(kept), mesh)


def read_tokenizer(folder: Path, config: dict[str, Any], architecture: Architecture) -> Tokenizer:
    tokenizer = Tokenizer(folder, config)
    if tokenizer.vocab_size > architecture.vocab_size:
        raise ValueError(
            f"its tokenizer has {tokenizer.vocab_size:,} tokens, but its embeddings only "
            f"{architecture.vocab_size:,}."
        )
    return tokenizer


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise ValueError(f"model must come from language.load, but it is {model!r:.80}.")


def fingerprint(weights: Weights) -> Array:
    """Return a few numbers that tell models apart, even two fine-tunings of one model."""
    rows = [x[0].astype(jnp.float32) for _, x in sorted(weights.items()) if x.ndim == 2]
    sizes = jnp.stack([jnp.abs(row).sum() for row in rows])
    return jnp.stack([sizes[start::8].sum() for start in range(8)])


def plain_key(key: Any) -> Array:
    """Check a user's key, and return it as JAX's default kind, whose draws can be sharded."""
    return jax.random.wrap_key_data(jax.random.key_data(as_key(key)), impl="threefry2x32")


@partial(jax.jit, static_argnames="length")
def respond(
    model: Model, prompts: Any, mask: Any, key: Array, length: int, temperature: float | None
) -> Episodes:
    """Sample a response to each of a batch of prompts that are padded at the start."""
    prompts, mask = model.shard_batch((prompts, mask))
    eos_ids = model.tokenizer.eos_ids
    responses = generation.generate(
        model.architecture, model.weights, prompts, mask, key, length, eos_ids, temperature
    )
    return Episodes(prompts, mask, responses.tokens, responses.mask, jnp.arange(len(prompts)))
