import jax
import numpy as np
import pytest

from purejaxppo import language
from purejaxppo.language.data import read_prompts
from purejaxppo.language.episodes import Episodes
from purejaxppo.language.rewards import Corpus
from tests.language.tiny import write_classifier

USER = {"role": "user", "content": "It"}
ROWS = [{"prompt": "It", "answer": 1, "level": 3}, {"prompt": [USER], "answer": 2}]
_ALL = np.ones((2, 1), bool)
EPISODES = Episodes(np.array([[2], [2]]), _ALL, np.array([[5], [6]]), _ALL, np.arange(2))


def call(function, model):
    corpus, reward = Corpus(read_prompts(ROWS), model.tokenizer), language.text_reward(function)
    reward.check(corpus, 1)
    return reward.score_episodes(EPISODES, corpus).tolist(), corpus


def test_a_function_in_trls_form_gets_its_arguments_by_name(model):
    def reward(completions, answer=None, scale=10, **others):
        assert completions == [" good", [{"role": "assistant", "content": " bad"}]]
        assert others == {"prompts": ["It", [USER]], "level": [3, None]}
        return [scale * x for x in answer]

    assert call(reward, model)[0] == [10, 20]
    assert call(lambda responses: list(map(len, responses)), model)[0] == [5, 4]


def test_other_names_are_filled_in_order_unless_one_is_a_column(model):
    assert call(lambda x, y, answer: [len(y[0]), answer[1]], model)[0] == [5, 2]
    with pytest.raises(ValueError, match="as 'answer', which is also a column"):
        call(lambda texts, answer: answer, model)


def test_a_function_can_not_change_the_runs_prompts(model):
    def reward(prompts, responses):
        prompts[1].append(USER)
        return [0, 0]

    assert call(reward, model)[1].rows[1].columns["prompt"] == [USER]


def test_a_reward_with_no_room_for_the_response_is_refused_before_training(model, tmp_path):
    folder = write_classifier(tmp_path / "short", max_position_embeddings=8)
    config = language.Config(prompts=["The film was"], response_length=4)
    reward = language.load_classifier(folder, "POSITIVE")
    with pytest.raises(ValueError, match=r"prompts\[0\], with a response, is 9 of the reward's"):
        language.make_train(config)(jax.random.key(0), model, reward)
