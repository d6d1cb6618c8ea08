"""Tiny models with random weights, written as transformers lays them out."""

import json

import numpy as np
import tokenizers
from safetensors.numpy import save_file

from purejaxppo.language.models import decoder, encoder
from purejaxppo.language.models.architectures import read_architecture
from purejaxppo.language.models.weights import _is_transposed

WORDS = ("The", "It", "film", "was", "good", "bad", "very", "user", "assistant", "system", ":")
EOS = 0
TEMPLATE = (
    "{% for m in messages %} {{ m.role }} : {{ m.content }}{{ eos_token }} very{% endfor %}"
    "{% if add_generation_prompt %} assistant :{% endif %}"
).replace("%} {{ m", "%}{{ ' ' }}{{ m")
_SIZES = {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24}
_SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 160}
CONFIGS = {
    "gpt2": {"n_layer": 2, "n_embd": 16, "n_head": 2, "n_positions": 160},
    "llama": {**_SIZES, "num_key_value_heads": 2, "tie_word_embeddings": True},
    "qwen2": {**_SIZES, "num_key_value_heads": 1},
    "bert": _SIZES,
    "roberta": {**_SIZES, "pad_token_id": 0},
    "distilbert": {"n_layers": 2, "dim": 16, "hidden_dim": 24, "n_heads": 2},
}


def write_model(folder, model_type="gpt2", words=WORDS, seed=0, **changes):
    """Its tokens are EOS and then the words, each with a space before it, as in SentencePiece."""
    folder.mkdir(parents=True)
    vocabulary = {"</s>": EOS} | {f"▁{word}": 1 + index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "</s>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = {"model_type": model_type, "vocab_size": len(vocabulary), "eos_token_id": EOS}
    config |= CONFIGS[model_type] | changes
    architecture = read_architecture(config, CONFIGS)
    prefix = decoder.FAMILIES[model_type].prefix
    shapes = decoder.shapes(architecture)
    return _write(folder, config, architecture, shapes, prefix, seed)


def write_classifier(folder, model_type="distilbert", **changes):
    """It spells most words out, so it needs more tokens for a text than the models do."""
    folder.mkdir(parents=True)
    letters = "abcdefghijklmnopqrstuvwxyz"
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "film", "was", "good", "bad"]
    pieces += [*letters, *(f"##{x}" for x in letters)]
    (folder / "vocab.txt").write_text("\n".join(pieces) + "\n")
    config = {"model_type": model_type, "vocab_size": len(pieces), "max_position_embeddings": 160}
    config |= {"id2label": {"0": "NEGATIVE", "1": "POSITIVE"}} | CONFIGS[model_type] | changes
    architecture = read_architecture(config, CONFIGS)
    shapes = encoder.shapes(architecture, len(config["id2label"]), 2)
    return _write(folder, config, architecture, shapes, f"{model_type}.", 1)


def _write(folder, config, architecture, shapes, prefix, seed):
    rng, tensors = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        is_gain = len(shape) == 1 and name.endswith("weight")
        tensor = rng.normal(is_gain, 0.2, shape).astype(np.float32)
        is_head = name.startswith(("lm_head", "classifier", "pre_classifier"))
        stored = tensor.T if _is_transposed(architecture, name) else tensor
        tensors[name if is_head else prefix + name] = np.ascontiguousarray(stored)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def counts_good(prompts, responses):
    return [response.count("good") for response in responses]
