"""Reading a model's `config.json`. Any key that might change what the model computes is checked."""

import fnmatch
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from purejaxppo.config import checks

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}
# Bookkeeping, and settings of initialisation, dropout, decoding and heads that we don't use.
_WITHOUT_EFFECT = """
    _* *_token_id *dropout* *_pdrop *_version architectures chunk_size_feed_forward do_sample
    dtype finetuning_task gradient_checkpointing id2label initializer_range is_llama_config
    label2id max_length max_window_layers n_ctx n_special num_labels output_attentions
    output_hidden_states output_past predict_special_tokens pretraining_tp problem_type
    reorder_and_upcast_attn return_dict sinusoidal_pos_embds summary_* task_specific_params
    tie_weights_ torch_dtype torchscript transformers.js_config type_vocab_size use_cache
""".split()  # noqa: SIM905
# Keys for which only one value is supported. Null, false and empty all mean "off".
_FIXED = {
    "add_cross_attention": False,
    "auto_map": False,  # it names code that comes with the model
    "is_decoder": False,
    "is_encoder_decoder": False,
    "partial_rotary_factor": 1,
    "position_embedding_type": "absolute",
    "pruned_heads": False,
    "quantization_config": False,
    "rope_interleaved": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "use_mrope": False,
    "use_sliding_window": False,
}


@dataclass(frozen=True)
class Architecture:
    """What a forward pass needs to know besides the weights."""

    model_type: str
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    max_positions: int
    activation: str
    epsilon: float
    is_tied: bool = True  # whether the logits use the input's embeddings
    biased: tuple[str, ...] = ()  # in the Llama family, the linear layers that have a bias
    frequencies: tuple[float, ...] = ()  # of the rotary positions
    first_position: int = 0


class _Keys:
    """A config that remembers which keys have been read."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config, self.unread = config, set(config)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return default if self._config.get(key) is None else self._config[key]

    def size(self, key: str, default: int | None = None) -> int:
        return int(checks.count(key, self.get(key, default)))

    def activation(self, key: str, default: str) -> str:
        return str(checks.choice(*ACTIVATIONS)(key, self.get(key, default)))


def read_architecture(
    config: Mapping[str, Any], model_types: Collection[str], ignore: Collection[str] = ()
) -> Architecture:
    """Check a `config.json` whose `model_type` must be among `model_types`."""
    keys = _Keys({key: value for key, value in config.items() if key not in ignore})
    model_type = keys.get("model_type")
    if not isinstance(model_type, str) or model_type not in model_types:
        raise ValueError(
            f"its model_type is {model_type!r}, and this loads only {', '.join(model_types)}."
        )
    for key, supported in _FIXED.items():
        if ((value := keys.get(key, supported)) or False) != supported:
            raise ValueError(f"its config.json has {key}={value!r}, which is not supported.")
    architecture = _READERS[model_type](keys, model_type)
    unknown = [x for x in keys.unread if not any(map(partial(fnmatch.fnmatch, x), _WITHOUT_EFFECT))]
    if unknown:
        raise ValueError(
            f"its config.json has unknown keys: {', '.join(sorted(unknown))}. If they don't change "
            f"what the model computes, pass ignore={sorted(unknown)}, or --ignore."
        )
    return architecture


def _gpt2(keys: _Keys, model_type: str) -> Architecture:
    width, heads = keys.size("n_embd", 768), keys.size("n_head", 12)
    return Architecture(
        model_type,
        layers=keys.size("n_layer", 12),
        width=width,
        mlp_width=keys.size("n_inner", 4 * width),
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        vocab_size=keys.size("vocab_size", 50257),
        max_positions=keys.size("n_positions", 1024),
        activation=keys.activation("activation_function", "gelu_new"),
        epsilon=checks.positive("layer_norm_epsilon", keys.get("layer_norm_epsilon", 1e-5)),
        is_tied=bool(keys.get("tie_word_embeddings", True)),
    )


def _llama(keys: _Keys, model_type: str) -> Architecture:
    width, heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    head_size = keys.size("head_dim", width // heads)
    biased: tuple[str, ...] = ()
    if model_type == "qwen2":
        biased = ("q_proj", "k_proj", "v_proj")
        keys.get("sliding_window")  # without effect, as `use_sliding_window` is off
        for kind in keys.get("layer_types", ()):
            checks.choice("full_attention")("layer_types", kind)
    else:
        if keys.get("attention_bias"):
            biased += ("q_proj", "k_proj", "v_proj", "o_proj")
        if keys.get("mlp_bias"):
            biased += ("gate_proj", "up_proj", "down_proj")
    return Architecture(
        model_type,
        layers=keys.size("num_hidden_layers"),
        width=width,
        mlp_width=keys.size("intermediate_size"),
        heads=heads,
        kv_heads=keys.size("num_key_value_heads", heads),
        head_size=head_size,
        vocab_size=keys.size("vocab_size"),
        max_positions=keys.size("max_position_embeddings"),
        activation=keys.activation("hidden_act", "silu"),
        epsilon=checks.positive("rms_norm_eps", keys.get("rms_norm_eps", 1e-6)),
        is_tied=bool(keys.get("tie_word_embeddings", False)),
        biased=biased,
        frequencies=_frequencies(keys, head_size),
    )


def _frequencies(keys: _Keys, head_size: int) -> tuple[float, ...]:
    """Return the radians per position of each pair of a head's features."""
    given = keys.get("rope_scaling", keys.get("rope_parameters", {}))
    rope = _Keys(checks.keywords("rope_parameters", given))
    theta = checks.positive("rope_theta", rope.get("rope_theta", keys.get("rope_theta", 10_000)))
    kind = rope.get("rope_type", rope.get("type", "default"))
    frequencies = theta ** -(np.arange(0, head_size, 2) / head_size)
    if checks.choice("default", "linear", "llama3")("rope_type", kind) != "default":
        slowed = frequencies / checks.positive("factor", rope.get("factor"))
        kept: Any = 0.0
        if kind == "llama3":  # features that turn many times in the old context keep their speed
            turns = rope.size("original_max_position_embeddings") * frequencies / (2 * np.pi)
            ends = [
                checks.positive(x, rope.get(x)) for x in ("low_freq_factor", "high_freq_factor")
            ]
            kept = np.interp(turns, ends, [0, 1])
        frequencies = kept * frequencies + (1 - kept) * slowed
    if rope.unread:
        raise ValueError(f"its rotary positions have {min(rope.unread)}, which is not supported.")
    return tuple(frequencies.tolist())


def _bert(keys: _Keys, model_type: str) -> Architecture:
    width, heads = keys.size("hidden_size", 768), keys.size("num_attention_heads", 12)
    first_position = keys.get("pad_token_id", 1) + 1 if model_type == "roberta" else 0
    keys.get("tie_word_embeddings")  # a classifier has no logits over tokens
    return Architecture(
        model_type,
        layers=keys.size("num_hidden_layers", 12),
        width=width,
        mlp_width=keys.size("intermediate_size", 3072),
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        vocab_size=keys.size("vocab_size"),
        max_positions=keys.size("max_position_embeddings", 512) - first_position,
        activation=keys.activation("hidden_act", "gelu"),
        epsilon=checks.positive("layer_norm_eps", keys.get("layer_norm_eps", 1e-12)),
        first_position=first_position,
    )


def _distilbert(keys: _Keys, model_type: str) -> Architecture:
    width, heads = keys.size("dim", 768), keys.size("n_heads", 12)
    keys.get("tie_word_embeddings")
    return Architecture(
        model_type,
        layers=keys.size("n_layers", 6),
        width=width,
        mlp_width=keys.size("hidden_dim", 3072),
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        vocab_size=keys.size("vocab_size"),
        max_positions=keys.size("max_position_embeddings", 512),
        activation=keys.activation("activation", "gelu"),
        epsilon=1e-12,
    )


_READERS = {
    "gpt2": _gpt2,
    "llama": _llama,
    "qwen2": _llama,
    "bert": _bert,
    "roberta": _bert,
    "distilbert": _distilbert,
}
