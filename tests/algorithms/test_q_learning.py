import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import QLearning, make_train, make_trainer
from purejaxppo.agent.distributions import epsilon_greedy
from purejaxppo.agent.policy import forward
from tests.helpers import assert_close, keys, recorded_updates, tiny_config
from tests.probes import discrete

# State 3 is the end. Action 0 in state 0 pays at once, but the way round pays more.
NEXT = np.array([[3, 1], [0, 2], [3, 2]])
REWARDS = np.array([[1.0, 0.0], [-1.0, 0.5], [3.0, -0.5]])
GAMMA = 0.9


class Corridor:
    """Its time limit of four steps is no part of the task."""

    auto_reset = False

    def observation_space(self, params):
        return discrete(4)

    def action_space(self, params):
        return discrete(2)

    def reset(self, key, params):
        place = jax.random.randint(key, (), 0, 3)
        return place, (place, 0)

    def step(self, key, state, action, params):
        place, reward = jnp.array(NEXT)[state[0], action], jnp.array(REWARDS)[state[0], action]
        return place, (place, state[1] + 1), reward, place == 3, state[1] >= 3, {}


def exact_values():
    values = np.zeros((4, 2))
    for _ in range(200):
        values[:3] = REWARDS + GAMMA * values.max(1)[NEXT]
    return values[:3]


@pytest.mark.slow
def test_it_finds_the_exact_values_while_acting_at_random(kernel):
    config = tiny_config(Corridor(), algorithm=QLearning(epsilon_end=1.0), kernel=kernel)
    config = config.replace(advantage="td", gamma=GAMMA, total_timesteps=16_000, learning_rate=0.03)
    policy = make_trainer(config).policy(jax.jit(make_train(config))(keys(1)[0]).state)
    places = jnp.arange(3)
    q_values = forward(policy, policy.observations.flatten(places)).actor.q_values
    assert_close(q_values * np.sqrt(policy.return_moments.var), exact_values(), atol=0.01)
    assert_close(policy.value(places), exact_values().max(1), atol=0.01)
    assert policy.act(places).tolist() == [1, 1, 0]


@pytest.mark.slow
def test_the_targets_are_pengs_q_of_lambda():
    settings = {"update_epochs": 1, "num_minibatches": 1, "normalize_reward": False}
    config = tiny_config(
        Corridor(), algorithm="q_learning", gamma=GAMMA, gae_lambda=0.6, **settings
    )
    update = recorded_updates(config.replace(learning_rate=0.3), 2)[1]
    steps = update.rollout
    now, following = (forward(update.policy, x).actor.q_values for x in (steps.obs, steps.next_obs))
    best, targets = following.max(-1), np.zeros((9, 4))
    for time in reversed(range(8)):
        stops = steps.ended[time] | (time == 7)
        later = np.where(stops, best[time], 0.4 * best[time] + 0.6 * targets[time + 1])
        targets[time] = steps.reward[time] + GAMMA * np.where(steps.terminated[time], 0, later)
    taken = np.take_along_axis(np.asarray(now), steps.action[..., None], -1)[..., 0]
    assert_close(update.metrics["value_loss"], np.mean((taken - targets[:8]) ** 2))


def test_epsilon_falls_in_a_line_and_then_stays():
    algorithm = QLearning(epsilon_start=0.9, epsilon_end=0.1, exploration_fraction=0.5)
    trainer = make_trainer(tiny_config(Corridor(), algorithm=algorithm, total_timesteps=256))
    state = jax.jit(trainer.init)(keys(1)[0])
    at = jax.vmap(lambda index: trainer.policy(state.replace(update_index=index)).epsilon)
    assert_close(at(jnp.arange(6)), np.array([0.9, 0.7, 0.5, 0.3, 0.1, 0.1]))


@pytest.mark.parametrize("epsilon", [0.0, 0.3, 1.0])
def test_epsilon_greedy_explores_only_what_is_legal(epsilon):
    q_values, legal = jnp.array([[1.0, 9, 2, 0]] * 2), jnp.array([[1, 0, 1, 1], [0] * 4], bool)
    logits, values = epsilon_greedy(q_values, legal, jnp.float32(epsilon))
    some = epsilon / 3 * np.array([1, 0, 1, 1]) + (1 - epsilon) * np.eye(4)[2]
    assert_close(jax.nn.softmax(logits), np.array([some, np.eye(4)[0]]))
    assert (values.tolist(), logits.argmax(1).tolist()) == ([2, 1], [2, 0])
