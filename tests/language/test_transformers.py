"""Transformers is the oracle. `pip install torch transformers` switches these tests on."""

import importlib
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import language
from purejaxppo.language.episodes import padded
from purejaxppo.language.models import adapters, generation
from tests.language.tiny import write_classifier, write_model

_import = importlib.import_module if os.environ.get("NEEDS_TRANSFORMERS") else pytest.importorskip
torch, transformers = _import("torch"), _import("transformers")
pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3["original_max_position_embeddings"] = 32
CHAT = [{"role": "user", "content": "What is 17 + 25? Déjà vu 🙂"}]
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def theirs(source, kind="AutoModelForCausalLM"):
    loader = getattr(transformers, kind)
    model, report = loader.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    return model.eval()


def logits_of(oracle, tokens):
    with torch.no_grad():
        return oracle(torch.tensor([tokens])).logits[0].numpy()


def assert_agrees(model, oracle, prompts, atol):
    """Compare a padded batch, and sampling through the cache, with each sequence run alone."""
    tokens, mask = padded(prompts, at_start=True)
    logits = jax.jit(language.Model.logits)(model, tokens, mask)
    sample = jax.jit(generation.generate, static_argnums=(0, 5, 6))
    sampled = sample(model.architecture, model.weights, tokens, mask, KEY, 6, (), 1.0)
    for row, prompt in enumerate(prompts):
        expected = logits_of(oracle, [*prompt, *sampled.tokens[row].tolist()])
        np.testing.assert_allclose(logits[row, -len(prompt) :], expected[: len(prompt)], atol=atol)
        log_probs = jax.nn.log_softmax(expected[len(prompt) - 1 : -1])
        picked = log_probs[jnp.arange(6), sampled.tokens[row]]
        np.testing.assert_allclose(sampled.log_probs[row], picked, atol=atol)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gpt2", {}),
        ("gpt2", {"n_inner": 20, "activation_function": "relu", "tie_word_embeddings": False}),
        ("llama", {"rope_theta": 50.0, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_scaling": LLAMA_3, "rope_theta": 100.0, "head_dim": 12}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}, "rms_norm_eps": 0.1}),
        ("qwen2", {}),
    ],
)
def test_a_tiny_model_agrees_in_both_directions(tmp_path, model_type, changes):
    oracle = theirs(write_model(tmp_path / "ours", model_type, **changes))
    prompts = [[1, 3, 4, 7, 7, 5] * 3, [2], [0, 6, 0]]
    assert_agrees(language.load(tmp_path / "ours"), oracle, prompts, atol=2e-5)

    oracle.to(torch.bfloat16).save_pretrained(tmp_path / "theirs", max_shard_size="3KB")
    assert len(list((tmp_path / "theirs").glob("*.safetensors"))) > 1
    (tmp_path / "ours/tokenizer.json").rename(tmp_path / "theirs/tokenizer.json")
    model = language.load(tmp_path / "theirs")
    params = adapters.initial_params(model.architecture, model.weights, 2, None, KEY)
    tuned = model.with_params(jax.tree.map(lambda x: x + 0.02, params))
    for ours, folder in ((model, tmp_path / "theirs"), (tuned, tuned.save(tmp_path / "tuned"))):
        found = jax.jit(language.Model.logits)(ours, np.array(prompts[:1]))[0]
        np.testing.assert_allclose(found, logits_of(theirs(folder), prompts[0]), atol=2e-5)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert"])
def test_a_tiny_classifier_agrees(tmp_path, model_type):
    folder = write_classifier(tmp_path / "model", model_type)
    oracle = theirs(folder, "AutoModelForSequenceClassification")
    oracle.save_pretrained(folder)  # with all the keys that its config.json can have
    classifier, texts = language.load_classifier(folder, "POSITIVE"), ["The film was odd", "bad"]
    expected = [jax.nn.softmax(logits_of(oracle, classifier.tokenizer.encode(x)))[1] for x in texts]
    np.testing.assert_allclose(classifier.score(texts), expected, atol=1e-6)


def test_a_reward_model_loads_as_a_sequence_classifier(tmp_path):
    padded_with_eos = write_model(tmp_path / "model", "qwen2", pad_token_id=0)
    rows = [{"prompt": "It was", "chosen": " good", "rejected": " bad"}] * 16
    reward, _ = language.fit_reward_model(language.load(padded_with_eos), rows, KEY)
    oracle = theirs(reward.save(tmp_path / "reward"), "AutoModelForSequenceClassification")
    expected = logits_of(oracle, [2, 4, 5, 0]) + reward.offset
    np.testing.assert_allclose(reward.score(["It was"], [" good"]), expected, atol=1e-4)


@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_real_model_agrees(name, tmp_path):
    model, tokenizer = language.load(name), transformers.AutoTokenizer.from_pretrained(name)
    prompts = [model.encode(text) for text in ("The film was", CHAT[0]["content"])]
    assert prompts[1] == tokenizer(CHAT[0]["content"]).input_ids
    if tokenizer.chat_template:
        prompts.append(model.encode(CHAT))
        expected = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)
        assert prompts[-1] == expected["input_ids"]
    assert_agrees(model, theirs(model.save(tmp_path / "saved")), prompts, atol=1e-3)
    saved, original = (logits_of(theirs(x), prompts[0]) for x in (tmp_path / "saved", name))
    np.testing.assert_allclose(saved, original, atol=1e-4)
    again = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert again.chat_template == tokenizer.chat_template


def test_the_real_classifier_agrees():
    texts = [
        "The film was a DELIGHT.",
        "Déjà vu: it's 2 hours\nof nothing 🙂",
        "It was fine, I guess",
    ]
    oracle = theirs(SENTIMENT, "AutoModelForSequenceClassification")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SENTIMENT)
    expected = [jax.nn.softmax(logits_of(oracle, tokenizer(x).input_ids))[1] for x in texts]
    found = language.load_classifier(SENTIMENT, "POSITIVE").score(texts)
    np.testing.assert_allclose(found, expected, atol=1e-5)
