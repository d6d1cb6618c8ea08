from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import language
from purejaxppo.language import advantages
from purejaxppo.language.episodes import padded, response_texts
from purejaxppo.language.rewards import Corpus
from purejaxppo.language.train import Tuner
from tests.language.tiny import EOS, counts_good, write_model

KEY = jax.random.key(0)
PROMPTS = ["The film was", "It", "very bad film was very"]
GOOD = language.token_reward(lambda episodes: (episodes.response == 5).sum(1))


def small(**changes):
    settings = {"prompts": PROMPTS, "response_length": 5, "batch_size": 8, "total_episodes": 24}
    return language.Config(**settings | changes)


def assert_close(first, second, atol):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=atol), first, second)


def test_advantages_match_a_calculation_by_hand():
    mask = jnp.array([[1, 1, 0], [1, 1, 1]], bool)
    rewards = advantages.token_rewards(jnp.array([2.0, 4.0]), jnp.full((2, 3), 0.5), mask)
    assert rewards.tolist() == [[-0.5, 1.5, 0], [-0.5, -0.5, 3.5]]
    values = jnp.array([[1.0, 2.0, 99.0], [0.0, 1.0, 2.0]])
    # The residuals are [0.5, -0.5] and [0.5, 0.5, 1.5].
    found = advantages.against_values(rewards, values, mask, 0.5)
    assert found.tolist() == [[0.25, -0.5, 0], [1.125, 1.25, 1.5]]


def test_a_group_baseline_leaves_the_response_itself_out():
    mask = jnp.array([[1, 0]] + [[1, 1]] * 5, bool)
    found = advantages.against_group(jnp.array([1.0, 2, 6, 10, 10, 10]), mask, 3)
    assert found.tolist() == [[-3, 0], [-1.5, -1.5], [4.5, 4.5], [0, 0], [0, 0], [0, 0]]


@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"lora_rank": None, "learning_rate": 0.003}, id="all weights"),
        pytest.param({"baseline": "group"}, id="group", marks=pytest.mark.slow),
        pytest.param({"baseline": "critic"}, id="critic", marks=pytest.mark.slow),
        pytest.param({"temperature": 0.7}, id="temperature", marks=pytest.mark.slow),
    ],
)
def test_training_reaches_the_best_policy_for_each_kl_weight(tmp_path, changes):
    """That is `pi_ref * exp(score / kl_coef)`, normalised over the 15 responses to each prompt."""
    model = language.load(write_model(tmp_path / "model", words=("a", "b"), n_layer=1))
    responses = [(*x, EOS) for n in range(3) for x in product((1, 2), repeat=n)]
    responses += list(product((1, 2), repeat=3))
    prompts, kl_coefs = [[1], [2, 2]], np.array([0.5, 1, 3])

    def score(response, index):  # one prompt wants "a" and the other "b", and EOS is worth a bit
        return (response == 1 + index[:, None]).sum(1) + 0.5 * (response[:, 1] == EOS)

    settings = {"learning_rate": 0.003} | changes
    if "lora_rank" not in changes:
        settings["lora_targets"] = ["c_attn", "c_proj", "c_fc"]
    config = language.Config(
        prompts=["a", "b b"],
        response_length=3,
        batch_size=128,
        total_episodes=128 * 300,
        **settings,
    )
    reward = language.token_reward(lambda episodes: score(episodes.response, episodes.prompt_index))
    train = jax.jit(jax.vmap(language.make_train(config), (None, None, None, 0)))
    out = train(KEY, model, reward, {"kl_coef": kl_coefs})

    def probabilities(model, prompt):
        logits = jax.jit(language.Model.logits)(model, *padded([[*prompt, *x] for x in responses]))
        steps = np.asarray(jax.nn.softmax(logits / config.temperature))[:, len(prompt) - 1 :]
        return np.array([steps[i, range(len(x)), x].prod() for i, x in enumerate(responses)])

    for agent, kl_coef in enumerate(kl_coefs):
        tuned, kls = model.with_state(jax.tree.map(lambda x, i=agent: x[i], out.state)), []
        for index, prompt in enumerate(prompts):
            reference = probabilities(model, prompt)
            assert reference.sum() == pytest.approx(1)
            best = reference * np.exp(score(padded(responses)[0], np.full(15, index)) / kl_coef)
            best /= best.sum()
            error, distance = (
                abs(x - best).sum() / 2 for x in (probabilities(tuned, prompt), reference)
            )
            assert error < min(0.04, distance / 3)
            kls.append(best @ np.log(best / reference))
        assert out.metrics["kl"][agent, -30:].mean() == pytest.approx(np.mean(kls), 0.1, 0.02)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"temperature": 0.6, "gradient_checkpointing": True}),
        pytest.param("qwen2", {"lora_rank": None, "baseline": "critic"}, marks=pytest.mark.slow),
    ],
)
def test_the_first_ratio_of_every_update_is_1(folders, name, changes):
    config = small(learning_rate=0.02, **changes)
    _, metrics = jax.jit(language.make_train(config))(KEY, language.load(folders[name]), GOOD)
    assert metrics["first_ratio_error"].max() < 1e-4
    assert metrics["approx_kl"].min() > 1e-3
    assert abs(metrics["kl"][0]) < 1e-4 < abs(metrics["kl"][-1])


def test_padding_and_tokens_after_eos_change_nothing(model):
    tuner = Tuner(small(batch_size=16, learning_rate=0.01), model, GOOD)
    collect, learn = jax.jit(tuner.collect), jax.jit(tuner.learn)
    state = tuner.init(KEY, model, None)
    for _ in range(2):  # so that the adapter and the value head aren't 0
        before, clean = state, collect(state, model, tuner.prompts)
        state, metrics = learn(state, model, clean, scores := tuner.score(GOOD, clean))
    episodes = clean.episodes
    assert not episodes.prompt_mask.all()
    assert not episodes.response_mask.all()

    def spoiled(x, mask=episodes.response_mask, sides=(0, 2)):
        return jnp.pad(jnp.where(mask, x, 7), [(0, 0), sides], constant_values=7)

    dirty = episodes._replace(
        prompt=spoiled(episodes.prompt, episodes.prompt_mask, (3, 0)),
        prompt_mask=jnp.pad(episodes.prompt_mask, [(0, 0), (3, 0)]),
        response=spoiled(episodes.response),
        response_mask=jnp.pad(episodes.response_mask, [(0, 0), (0, 2)]),
    )
    again, its_metrics = learn(before, model, type(clean)(dirty, *map(spoiled, clean[1:])), scores)
    its_metrics["responses"] = its_metrics["responses"][:, :5]
    assert_close((state, metrics), (again, its_metrics), atol=1e-4)


@pytest.mark.parametrize(("count", "changes"), [(3, {}), (12, {}), (3, {"baseline": "group"})])
def test_every_prompt_comes_once_before_any_comes_again(model, count, changes):
    tuner = Tuner(small(prompts=["It"] * count, **changes), model, GOOD)
    state = tuner.init(KEY, model, None)
    order = jax.vmap(lambda i: tuner._next_prompts(state._replace(updates=i)))(jnp.arange(9))
    groups = np.asarray(order).reshape((-1, 4 if changes else 1))
    assert (groups == groups[:, :1]).all()
    passes = groups[:, 0].reshape(-1, count)
    assert (np.sort(passes) == np.arange(count)).all()
    assert len(set(map(tuple, passes))) > 1


def test_the_kl_weight_follows_its_target_and_a_cut_response_is_penalised(model):
    config = small(kl_target=1.0, kl_horizon=16, total_episodes=320, learning_rate=0.01)
    nothing = language.token_reward(lambda episodes: 0 * episodes.prompt_index)
    train = jax.jit(language.make_train(config))
    _, metrics = train(KEY, model, nothing, {"missing_eos_penalty": 1.0})
    errors = np.clip(metrics["kl"] - 1, -0.2, 0.2)
    assert errors.min() < 0 < errors.max()
    np.testing.assert_allclose(np.diff(np.log(metrics["kl_coef"])), errors[:-1] / 2, atol=1e-5)
    assert metrics["ended"][-10:].mean() > metrics["ended"][0] + 0.2


def test_a_text_reward_gets_each_agents_responses_with_their_columns(model):
    seen = []

    def reward(prompts, responses, word, unused=None):
        seen.extend(zip(prompts, word, strict=True))
        return [text.split().count(x) for text, x in zip(responses, word, strict=True)]

    rows = [{"prompt": "It", "word": "good"}, {"prompt": "The film", "word": "bad"}]
    train = jax.jit(jax.vmap(language.make_train(small(prompts=rows)), (0, None, None)))
    out = train(jax.random.split(KEY), model, language.text_reward(reward))
    assert len(seen) == 2 * 24
    assert set(seen) == {("It", "good"), ("The film", "bad")}
    wanted = 5 + out.metrics["response_prompts"][..., None]
    expected = (out.metrics["responses"] == wanted).sum(-1)
    np.testing.assert_array_equal(out.metrics["response_scores"], expected)
    assert len(repr(out).splitlines()) < 20
    with pytest.raises(ValueError, match="holds 2 agents"):
        model.with_state(out.state)
    with pytest.raises(ValueError, match=r"prompts\[0\]: it has no 'word'"):
        language.make_train(small())(KEY, model, language.text_reward(reward))


@pytest.mark.parametrize("word", [5, 7, 9])  # which are 1, 4 and 9 of the classifier's tokens
def test_a_classifier_reads_the_whole_text_however_long(model, classifier, word):
    config = small(prompts=["The film was"], response_length=3)
    prompt, response = padded([[1, 3, 4]] * 4), padded([[word] * 3, [6, EOS], [EOS], [word]])
    episodes = language.Episodes(*prompt, *response, np.zeros(4, int))
    corpus = Corpus(config.rows(), model.tokenizer)
    found = jax.jit(lambda reward, x: reward.score_episodes(x, corpus))(classifier, episodes)
    texts = ["The film was" + x for x in response_texts(episodes, model.tokenizer)]
    assert texts[1:3] == ["The film was bad", "The film was"]
    np.testing.assert_allclose(found, classifier.score(texts), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (language.text_reward(lambda *_: 1 / 0), "The reward <lambda> raised ZeroDivisionError"),
        (language.text_reward(lambda *_: [None] * 8), "must return one number for each of the 8"),
        (
            language.token_reward(lambda x: jnp.log(x.prompt_index - 1.0)),
            r"gave (nan|-inf) for the resp",
        ),
    ],
)
def test_a_failing_reward_stops_a_compiled_run(model, reward, message):
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(jax.jit(language.make_train(small()))(KEY, model, reward))


@pytest.mark.slow
@pytest.mark.devices(2)
@pytest.mark.parametrize("lora_rank", [8, None])
def test_two_devices_agree_with_one(folders, classifier, lora_rank):
    one, two = (language.load(folders["qwen2"], devices=count) for count in (1, 2))
    matrix = two.weights["layers.0.mlp.up_proj.weight"]
    assert [x.data.shape for x in matrix.addressable_shards] == [(8, 24)] * 2
    reward = classifier if lora_rank else language.text_reward(counts_good)
    train = jax.jit(language.make_train(small(lora_rank=lora_rank, learning_rate=0.001)))
    expected, found = train(KEY, one, reward), train(KEY, two, reward)
    assert_close(found.metrics, expected.metrics, atol=1e-4)
    tokens = jnp.array([[1, 3, 4]])
    tuned = one.with_state(expected.state), two.with_state(found.state)
    assert_close(*(x.logits(tokens) for x in tuned), atol=1e-3)
    assert np.abs(tuned[0].logits(tokens) - one.logits(tokens)).max() > 0.01


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_memory_has_one_copy_of_the_weights_and_no_batch_of_logits(tmp_path):
    def bytes_of(model, agents, **changes):
        train = jax.vmap(language.make_train(small(**changes)), (0, None, None))
        compiled = jax.jit(train).lower(jax.random.split(KEY, agents), model, GOOD).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    wide = language.load(write_model(tmp_path / "wide", n_embd=512))
    weights = sum(x.nbytes for x in wide.weights.values())
    sizes = {"batch_size": 2, "response_length": 2, "prompts": ["It"]}
    assert bytes_of(wide, 4, **sizes) - bytes_of(wide, 2, **sizes) < weights / 4

    wordy = language.load(write_model(tmp_path / "wordy", vocab_size=50_000))
    sizes = {"batch_size": 64, "total_episodes": 64, "response_length": 128, "num_minibatches": 1}
    for lora_rank in (8, None):
        assert bytes_of(wordy, 1, lora_rank=lora_rank, **sizes) < 64 * 128 * 50_000 * 4 / 5


def test_a_state_fits_only_the_model_that_it_came_from(model, tmp_path):
    state = Tuner(small(), model, GOOD).init(KEY, model, None)
    assert_close(model.with_state(state), model, atol=0)
    with pytest.raises(ValueError, match="from another model"):
        language.load(write_model(tmp_path / "other", seed=1)).with_state(state)


@pytest.mark.parametrize(
    ("changes", "hparams", "message"),
    [
        ({"batch_size": 7}, {}, "num_minibatches=2 must divide batch_size=7"),
        ({"baseline": "group", "group_size": 3}, {}, "group_size=3 must divide"),
        ({"group_size": 8}, {}, "group_size has no effect"),
        ({"total_episodes": 4}, {}, "less than one batch"),
        ({"lora_targets": ["q_proj"]}, {}, "The choices are: c_attn, c_proj, c_fc"),
        ({"response_length": 158}, {}, r"prompts\[0\]: its prompt has 3 tokens"),
        ({}, {"kl_coeff": 1}, "Did you mean 'kl_coef'"),
        ({}, {"kl_target": 1}, "has no effect unless"),
        ({}, {"kl_coef": -1}, "out of range"),
        ({}, {"kl_coef": jnp.ones(2)}, "in_axes"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(model, changes, hparams, message):
    with pytest.raises(ValueError, match=message):
        language.make_train(small(**changes))(KEY, model, GOOD, hparams)
