"""Learn Pendulum from ten episodes of an expert, with AIRL: `python examples/inverse_rl.py`.

The environment's reward trains the expert and scores the results. The learners never see it.
"""

import json

import jax

from purejaxppo import Config, Policy, make_train, make_trainer, preset, rewards

PENDULUM = preset("Pendulum-v1").replace(total_timesteps=300_000)
expert_key, demonstration_key, learner_key, fresh_key, test_key = jax.random.split(
    jax.random.key(0), 5
)


def trained(config: Config, key: jax.Array) -> Policy:
    return make_trainer(config).policy(jax.jit(make_train(config))(key).state)


def at_random(obs: jax.Array, key: jax.Array) -> jax.Array:
    return jax.random.uniform(key, (1,), minval=-2, maxval=2)


def true_return(policy: Policy) -> float:
    return round(float(rewards.record(PENDULUM, policy, test_key, 256).returns.mean()), 1)


expert = trained(PENDULUM, expert_key)
demonstrations = rewards.record(PENDULUM, expert, demonstration_key, num_episodes=10)

config = PENDULUM.replace(learning_rate=0.002, reward=rewards.AIRL(demonstrations))
learned, reward, _ = jax.jit(lambda key: rewards.imitate(config, key))(learner_key)

# If AIRL has recovered the reward, and not only the policy, a new agent can learn from it alone.
retrained = trained(PENDULUM.replace(reward=reward), fresh_key)

agents = {"random": at_random, "expert": expert, "learned": learned, "retrained": retrained}
print(json.dumps({name: true_return(agent) for name, agent in agents.items()}))
