import jax
import numpy as np
import pytest

from purejaxppo import language
from purejaxppo.language.data import read_demonstrations
from purejaxppo.language.episodes import padded
from purejaxppo.language.finetuning import encode_demonstration
from purejaxppo.language.rewards import Corpus
from tests.language.tiny import EOS, WORDS, write_model

KEY = jax.random.key(0)


def says(role, content):
    return {"role": role, "content": content}


TURNS = [says("user", "It"), says("assistant", "good"), says("user", "film")]
TURNS.append(says("assistant", "bad film"))


@pytest.mark.parametrize(
    ("row", "learned"),
    [
        ({"text": "It was good"}, [2, 4, 5, EOS]),
        ({"prompt": "It was", "completion": " good"}, [5, EOS]),
        ({"prompt": "It was", "completion": " good</s>"}, [5, EOS]),
        ({"messages": TURNS}, [5, EOS, 6, 3, EOS]),
        ({"prompt": TURNS[:3], "completion": TURNS[3:]}, [6, 3, EOS]),
    ],
)
def test_only_responses_and_their_eos_are_learned(model, row, learned):
    tokens, is_learned = encode_demonstration(model, read_demonstrations([row])[0])
    assert np.array(tokens)[is_learned].tolist() == learned


def test_finetuning_learns_the_demonstrations_frequencies(model):
    rows = [{"prompt": "It was", "completion": x} for x in (" good", " good", " good", " bad")]
    rows.append({"prompt": "The film was very", "completion": " very bad"})
    options = {"epochs": 200, "learning_rate": 0.02, "lora_rank": None}
    taught = language.finetune(model, rows, KEY, **options)
    shares = jax.nn.softmax(taught.logits([[2, 4]])[0, -1])
    np.testing.assert_allclose(shares[5:7], [0.75, 0.25], atol=0.02)
    assert taught.generate(["The film was very"], KEY, temperature=0) == [" very bad"]
    with pytest.raises(ValueError, match=r"demonstrations\[1\]: it has 201 tokens"):
        language.finetune(model, [rows[0], {"text": "very " * 199 + "bad"}], KEY)


@pytest.fixture(scope="module")
def fitted(folders):
    """The odds are 3 to 1 for "good" over "film", and 9 to 1 for "good" over "bad"."""
    model = language.load(folders["qwen2"])
    pairs = [(" good", " film")] * 3 + [(" film", " good")]
    pairs += [(" good", " bad")] * 9 + [(" bad", " good")]
    rows = [{"prompt": "It was", "chosen": x, "rejected": y} for x, y in pairs]
    options = {"epochs": 200, "batch_size": 14, "learning_rate": 0.01, "held_out": 0}
    return model, *language.fit_reward_model(model, rows, KEY, **options)


def test_a_reward_model_has_the_log_odds_on_the_scale_of_the_models_samples(fitted):
    model, reward, metrics = fitted
    good, film, bad = reward.score(["It was"] * 3, [" good", " film", " bad"])
    assert good > film
    assert (good - bad) / (good - film) == pytest.approx(np.log(9) / np.log(3), abs=0.05)
    assert metrics["loss"][0] == pytest.approx(np.log(2))
    prompts = ["It was"] * 256
    scores = reward.score(prompts, model.generate(prompts, jax.random.key(1), 2))
    assert (scores.mean(), scores.std()) == pytest.approx((0, 1), abs=0.35)


def test_a_reward_model_scores_tokens_as_it_scores_text(fitted, tmp_path):
    model, reward, _ = fitted
    expected = reward.score(["It was", "It", "It"], [" good", " bad film", ""])
    loaded = language.load_reward_model(reward.save(tmp_path / "reward"))
    other = language.load(write_model(tmp_path / "other", words=WORDS[::-1]))
    rows = language.Config(prompts=["It was", "It"]).rows()
    for policy in (model, other):
        prompts = padded([policy.encode(x) for x in ("It was", "It", "It")], at_start=True)
        responses = padded([[*policy.encode("good"), EOS], policy.encode("bad film"), [EOS]])
        episodes = language.Episodes(*prompts, *responses, np.array([0, 1, 1]))
        corpus = Corpus(rows, policy.tokenizer)
        score = jax.jit(lambda reward, x, corpus=corpus: reward.score_episodes(x, corpus))
        np.testing.assert_allclose(score(loaded, episodes), expected, atol=1e-4)
        assert ("callback" in score.lower(loaded, episodes).as_text()) == (policy is other)


@pytest.mark.slow
def test_held_out_rows_are_not_trained_on(model):
    """The labels are coin flips, which the model can only memorise."""
    rng = np.random.default_rng(0)
    texts = [[" ".join(rng.choice(WORDS, 6)) for _ in range(2)] for _ in range(120)]
    rows = [{"chosen": f"It {x}", "rejected": f"It {y}"} for x, y in texts]
    options = {"held_out": 0.5, "epochs": 60, "learning_rate": 0.01, "lora_rank": None}
    _, metrics = language.fit_reward_model(model, rows, KEY, **options)
    assert metrics["loss"][-8:].mean() < 0.05
    assert 0.3 < metrics["held_out_accuracy"] < 0.7


def test_a_prompt_that_ends_with_the_next_words_space_is_refused(model):
    row = {"prompt": "It was ", "completion": "good"}
    with pytest.raises(ValueError, match="ends with a space"):
        language.finetune(model, [row], KEY)
    with pytest.raises(ValueError, match="ends with a space"):
        language.fit_reward_model(model, [row | {"chosen": "good", "rejected": "bad"}], KEY)
