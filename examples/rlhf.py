"""RLHF in miniature, with a causal transformer: `python examples/rlhf.py`.

A prompt names a topic and gives a first word, and the policy writes up to six more. A hidden true
score adds up how well each word suits the topic, and takes points off for each repeat. No person
is involved: the demonstrations are scripted, and the preferences are simulated from that score,
with noise. The learners never see the score itself.

The demonstrations hardly repeat a word, so the reward model never learns that repeats are bad. The
KL penalty keeps the policy among texts that the model knows. `rlhf.png` shows what happens as the
penalty is weakened.
"""

import json
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from gymnax.environments import spaces
from matplotlib.figure import Figure

from purejaxppo import Config, Policy, make_train, make_trainer, rewards

TOPICS, WORDS, PROMPT, LENGTH = 3, 15, 2, 8
END, BLANK, FIRST_TOPIC = WORDS, WORDS + 1, WORDS + 2  # the tokens after the words
SUITABILITY = jax.random.normal(jax.random.key(0), (TOPICS, WORDS))
BETAS, CHOSEN = jnp.array([0.0, 0.1, 0.2, 0.4, 0.8, 2.0]), 3


def true_score(tokens: jax.Array) -> jax.Array:
    uses = (tokens[:, None] == jnp.arange(WORDS)).sum(0)
    return SUITABILITY[tokens[0] - FIRST_TOPIC] @ (uses > 0) - jnp.maximum(uses - 1, 0).sum()


class Params(NamedTuple):
    max_steps_in_episode: int = LENGTH - PROMPT


class Writing:
    """The state and the observation are the tokens so far, and an action is the next one."""

    auto_reset = False
    default_params = Params()

    def observation_space(self, params: Params) -> spaces.Box:
        return spaces.Box(0, FIRST_TOPIC + TOPICS - 1, (LENGTH,), jnp.int32)

    def action_space(self, params: Params) -> spaces.Discrete:
        return spaces.Discrete(WORDS + 1)

    def reset(self, key: jax.Array, params: Params) -> tuple[jax.Array, jax.Array]:
        topic, word = jax.random.randint(key, (PROMPT,), 0, jnp.array([TOPICS, WORDS]))
        tokens = jnp.full(LENGTH, BLANK).at[0].set(FIRST_TOPIC + topic).at[1].set(word)
        return tokens, tokens

    def step(self, key: jax.Array, tokens: jax.Array, action: jax.Array, params: Params) -> Any:
        tokens = tokens.at[(tokens != BLANK).sum()].set(action)
        done = (action == END) | (tokens[-1] != BLANK)
        return tokens, tokens, jnp.where(done, true_score(tokens), 0), done, False, {}


def demonstrator(tokens: jax.Array, key: jax.Array) -> jax.Array:
    """Pick any unused word or the end token, whatever the topic."""
    is_used = (tokens[:, None] == jnp.arange(WORDS + 1)).any(0)
    return jax.random.categorical(key, jnp.where(is_used, -jnp.inf, 0))


class Transformer(nn.Module):
    """A causal transformer, from a batch of texts to the features of each one's last token."""

    width: int = 32
    blocks: int = 1

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(FIRST_TOPIC + TOPICS, self.width)(tokens)
        x += nn.Embed(LENGTH, self.width)(jnp.arange(LENGTH))
        seen = jnp.tri(LENGTH, dtype=bool)[None]  # the causal mask
        for block in range(self.blocks):
            context = nn.LayerNorm()(x)
            if block == self.blocks - 1:  # no other token's output is read
                last = (tokens != BLANK).sum(1) - 1
                x, seen = x[jnp.arange(len(x)), last, None], seen[0, last, None]
            attention = nn.MultiHeadAttention(num_heads=2)
            x += attention(nn.LayerNorm()(x), context, mask=seen[:, None])
            x += nn.Dense(self.width)(nn.relu(nn.Dense(2 * self.width)(nn.LayerNorm()(x))))
        return x[:, 0]


class LanguageModel(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, zeros = Transformer()(tokens), nn.initializers.zeros
        logits = nn.Dense(WORDS + 1, kernel_init=zeros, name="actor")(x)
        return logits, nn.Dense(1, kernel_init=zeros, name="critic")(x)


class Judge(nn.Module):
    @nn.compact
    def __call__(self, transition: dict[str, jax.Array]) -> jax.Array:
        return nn.Dense(1, kernel_init=nn.initializers.zeros)(Transformer()(transition["next_obs"]))


config = Config(
    env=Writing(),
    network=LanguageModel(),
    total_timesteps=100_000,
    num_envs=128,
    num_steps=8,
    update_epochs=2,
    num_minibatches=4,
    learning_rate=0.003,
    gamma=1.0,
    ent_coef=0.0,
)
keys = jax.random.split(jax.random.key(1), 7)


@jax.jit
def prepare() -> tuple[Policy, rewards.RewardModel, jax.Array]:
    """Run stages 1 and 2: clone the demonstrations, then fit a reward model to preferences."""
    demonstrations = rewards.record(config, demonstrator, keys[0], 8000)
    reference, _ = rewards.clone(config, demonstrations, keys[1], steps=2000, learning_rate=0.01)
    texts = rewards.record(config, reference, keys[2], 12_000, greedy=False)
    model, metrics = rewards.fit_reward_model(
        config,
        rewards.simulate_preferences(texts, keys[3], noise=0.5),
        keys[4],
        network=Judge(),
        inputs=["next_obs"],
        final_only=True,
        steps=2000,
    )
    return reference, model, metrics["held_out_accuracy"]


@jax.jit
def tune(reference: Policy, model: rewards.RewardModel) -> dict[str, jax.Array]:
    """Run stage 3, PPO, for every beta at once. Each policy then answers the same prompts."""
    tuning = config.replace(reward=rewards.KLPenalty(reference, model))
    before = rewards.record(config, reference, keys[6], 4000, greedy=False)

    def with_beta(beta: jax.Array) -> dict[str, jax.Array]:
        state, metrics = make_train(tuning)(keys[5], {"reward.beta": beta})
        policy = make_trainer(tuning).policy(state)
        after = rewards.record(config, policy, keys[6], 4000, greedy=False)
        return {
            "kl": metrics["kl"][-1] * metrics["episode_length"][-1],  # of a whole text
            "true score": after.returns.mean() - before.returns.mean(),
            "model score": model.score(after).mean() - model.score(before).mean(),
            "win_rate": (after.returns > before.returns).mean(),
        }

    return jax.vmap(with_beta)(BETAS)


def draw(results: dict[str, jax.Array]) -> None:
    figure = Figure((6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, colour in (("model score", "#D55E00"), ("true score", "#0072B2")):
        axes.plot(results["kl"], results[name], "o-", color=colour, label=name)
    for beta, *point in zip(BETAS, results["kl"], results["true score"], strict=True):
        axes.annotate(f"β = {beta:g}", point, xytext=(3, -13), textcoords="offset points", size=8)
    axes.set(
        xlabel="KL from the reference, in nats for each text", ylabel="gain over the reference"
    )
    axes.margins(0.1)
    axes.legend(frameon=False)
    figure.savefig("rlhf.png", dpi=90)


reference, model, accuracy = prepare()
print(f"The reward model ranks {accuracy:.0%} of held-out pairs as their labels do.")
results = tune(reference, model)
draw(results)
for index, beta in enumerate(BETAS):
    print(f"beta {beta:.1f}:", ", ".join(f"{name} {x[index]:.2f}" for name, x in results.items()))
chosen = {name: results[name][CHOSEN] for name in ("win_rate", "kl")} | {"beta": BETAS[CHOSEN]}
print(json.dumps({name: round(float(x), 3) for name, x in chosen.items()}))
