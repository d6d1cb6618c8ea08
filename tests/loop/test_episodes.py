import numpy as np

from purejaxppo.core.types import Rollout
from purejaxppo.loop.rollout import empty_log, track_episodes


def test_an_episode_counts_its_last_step_and_those_of_earlier_rollouts():
    def after(log, ended):
        ended, rewards = np.array(ended, bool)[:, None], np.full((len(ended), 1), 2, "f")
        blank = Rollout(*[None] * len(Rollout._fields))
        rollout = blank._replace(reward=rewards, terminated=ended, truncated=ended)
        return track_episodes(log, rollout, rewards, 0.5)

    log, _, first = after(empty_log(1), [0, 1, 0])
    _, discounted, second = after(log, [0, 0, 1])
    assert first == {"episode_return": 4, "episode_length": 2, "episodes": 1}
    assert second == {"episode_return": 8, "episode_length": 4, "episodes": 1}
    assert discounted.ravel().tolist() == [3, 3.5, 3.75]
