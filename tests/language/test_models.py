import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from purejaxppo import language
from purejaxppo.language.episodes import padded
from purejaxppo.language.models import adapters, generation, vocabulary
from tests.language.tiny import EOS, edit_config, write_classifier, write_model

KEY = jax.random.key(0)


@pytest.mark.parametrize(("name", "length"), [("gpt2", 6), ("llama", 70), ("qwen2", 1)])
def test_the_cache_gives_what_each_sequence_gives_alone(folders, name, length):
    model, prompts = language.load(folders[name]), [[1, 3, 4], [2], [1, 3, 4, 7, 7]]
    arguments = model.architecture, model.weights, *padded(prompts, at_start=True), KEY, length
    found = generation.generate(*arguments, (), 0.7)
    whole = [[*x, *y] for x, y in zip(prompts, found.tokens.tolist(), strict=True)]
    every = jax.nn.log_softmax(jax.jit(language.Model.logits)(model, *padded(whole)) / 0.7)
    for row, prompt in enumerate(prompts):
        expected = every[row, len(prompt) - 1 + np.arange(length), found.tokens[row]]
        np.testing.assert_allclose(found.log_probs[row], expected, atol=2e-5)


def test_a_response_ends_with_its_first_eos(model):
    prompts = padded([[1]] * 64)
    found = generation.generate(model.architecture, model.weights, *prompts, KEY, 8, (EOS, 5), 1.0)
    lengths = np.asarray(found.mask).sum(1)
    assert len(set(lengths)) > 3
    for tokens, mask, length in zip(found.tokens.tolist(), found.mask, lengths, strict=True):
        assert mask[:length].all()
        assert not {EOS, 5} & set(tokens[: length - 1])
        assert length == 8 or tokens[length - 1] in (EOS, 5)
        assert not any(tokens[length:])


def test_sampling_by_blocks_follows_the_softmax():
    logits = jnp.full(700, -30.0).at[jnp.array([3, 255, 256, 699])].set(jnp.log(jnp.arange(1, 5)))
    tokens, log_probs = vocabulary.sample(jnp.tile(logits, (8000, 1)), KEY)
    shares = np.bincount(tokens)[[3, 255, 256, 699]] / 8000
    np.testing.assert_allclose(shares, [0.1, 0.2, 0.3, 0.4], atol=0.02)
    np.testing.assert_allclose(log_probs, jax.nn.log_softmax(logits)[tokens], atol=1e-6)


@pytest.mark.parametrize("trains_embeddings", [False, True])
def test_log_probs_in_chunks_have_the_plain_value_and_gradient(trains_embeddings):
    rng = np.random.default_rng(0)
    hidden, embeddings, weights = (rng.normal(size=x) for x in [(50, 13, 4), (9, 4), (50, 13)])
    tokens = rng.integers(9, size=(50, 13))

    def plain(hidden, embeddings):
        every = jax.nn.log_softmax(hidden @ embeddings.T)
        return (weights * jnp.take_along_axis(every, tokens[..., None], -1)[..., 0]).sum()

    def ours(hidden, embeddings):
        return (weights * vocabulary.log_probs(hidden, embeddings, tokens, trains_embeddings)).sum()

    by = (0, 1) if trains_embeddings else 0
    both = [jax.jit(jax.value_and_grad(f, by))(hidden, embeddings) for f in (plain, ours)]
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-4), *both)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_adapter_survives_merging_and_saving(folders, tmp_path, dtype):
    model, tokens = language.load(folders["qwen2"], dtype=dtype), jnp.array([[1, 3, 4, 5]])
    params = adapters.initial_params(model.architecture, model.weights, 2, ["up_proj"], KEY)
    params = jax.tree.map(lambda x: x + 0.02, params)
    logits = jax.jit(language.Model.logits)
    expected = logits(model.replace(weights=model.weights | params), tokens)
    assert np.abs(expected - logits(model, tokens)).max() > 0.1
    tuned = model.with_params(params)
    loaded = language.load(tuned.save(tmp_path / "tuned"))
    jax.tree.map(np.testing.assert_array_equal, loaded.weights, tuned.weights)
    tolerance = {"float32": 1e-5, "bfloat16": 0.05}[dtype]
    np.testing.assert_allclose(logits(loaded, tokens), expected, atol=tolerance)
    with pytest.raises(ValueError, match="never overwritten"):
        tuned.save(tmp_path / "tuned")


def test_shards_load_as_one_file_does(model, tmp_path):
    folder = write_model(tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    jax.tree.map(np.testing.assert_array_equal, language.load(folder), model)
    (folder / "model-1.safetensors").unlink()
    with pytest.raises(ValueError, match=r"model-1\.safetensors is missing"):
        language.load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mistral"}, "model_type is 'mistral'"),
        ({"auto_map": {"AutoModel": "code.Model"}}, "auto_map"),
        ({"hidden_act": "xielu"}, "hidden_act 'xielu'"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "rope_type 'yarn'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"use_sliding_window": True}, "use_sliding_window=True"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"logit_softcap": 30}, "unknown keys: logit_softcap"),
        ({"num_hidden_layers": 1}, "has the tensor model.layers.1"),
        ({"num_hidden_layers": 3}, "lacks 12 of its tensors"),
        ({"num_key_value_heads": 2}, "k_proj.bias has the shape"),
        ({"tie_word_embeddings": True}, "lm_head differs"),
    ],
)
def test_what_would_compute_something_else_is_refused_by_name(tmp_path, changes, message):
    edit_config(folder := write_model(tmp_path / "model", "qwen2"), **changes)
    with pytest.raises(ValueError, match=message):
        language.load(folder)


def test_an_unknown_key_can_be_ignored(tmp_path):
    edit_config(folder := write_model(tmp_path / "model"), my_note="hello")
    assert language.load(folder, ignore=["my_note"]).architecture.layers == 2


def test_pickled_weights_and_missing_folders_are_refused(tmp_path):
    folder = write_model(tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="can run code"):
        language.load(folder)
    with pytest.raises(ValueError, match="There is no folder"):
        language.load(str(tmp_path / "other"))


def test_a_chat_template_runs_in_a_sandbox(tmp_path):
    folder = write_model(tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__base__ }}")
    with pytest.raises(ValueError, match="SecurityError"):
        language.load(folder).encode([{"role": "user", "content": "It"}])


def test_generate_gives_each_prompt_its_own_response_in_any_batch(model):
    prompts = ["The film was", "It", "very bad film", "good", "was"]
    together = model.generate(prompts, KEY, 4, temperature=0)
    assert model.generate(prompts, KEY, 4, temperature=0, batch_size=2) == together
    assert len(set(together)) > 1
    assert all(text.startswith(" ") for text in together if text)
    with pytest.raises(ValueError, match=r"prompts\[1\]: its prompt has 150 tokens"):
        model.generate(["It", "very " * 149 + "good"], KEY)


def test_a_classifier_needs_the_name_of_its_label(folders, classifier, tmp_path):
    texts = ["The film was good", "very bad"]
    negative = language.load_classifier(folders["classifier"], "NEGATIVE")
    np.testing.assert_allclose(negative.score(texts) + classifier.score(texts), 1, atol=1e-6)
    swapped = write_classifier(tmp_path / "x", id2label={"1": "NEGATIVE", "0": "POSITIVE"})
    found = language.load_classifier(swapped, "POSITIVE").score(texts)
    np.testing.assert_array_equal(found, negative.score(texts))
    with pytest.raises(ValueError, match="which label to reward: NEGATIVE, POSITIVE"):
        language.load_classifier(folders["classifier"])
    with pytest.raises(ValueError, match="Did you mean 'POSITIVE'"):
        language.load_classifier(folders["classifier"], "positive")


def test_weights_that_are_not_finite_are_refused(model):
    with pytest.raises(ValueError, match="NaN or infinite"):
        model.with_params({"wte.weight": model.weights["wte.weight"] * np.nan})


def test_a_template_may_mark_the_assistants_text_and_ask_if_the_date_is_known(tmp_path):
    folder = write_model(tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{%- generation -%} It {%- endgeneration %}"
        "{% if strftime_now is defined %} good{% else %} was{% endif %}"
    )
    assert language.load(folder).encode([{"role": "user", "content": ""}]) == [2, 4]
