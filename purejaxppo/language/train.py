"""PPO on a language model. An episode is one response, and an action is one token.

One update is `collect`, `score` and `learn`. The reference policy is the model as it was given.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxppo.algorithms.ppo import approx_kl, clipped_objective
from purejaxppo.core.normalize import Moments, initial_moments, reward_scale, update_moments
from purejaxppo.core.types import Hparams, Metrics
from purejaxppo.language import advantages
from purejaxppo.language.config import SETTINGS, Config
from purejaxppo.language.episodes import Episodes, encode_prompts, has_ended, whole_sequences
from purejaxppo.language.model import Model, check_model, fingerprint, plain_key
from purejaxppo.language.models import adapters, decoder, generation, vocabulary
from purejaxppo.language.models.layers import Weights, unit_rms
from purejaxppo.language.rewards import Corpus, Reward, check_reward, checked_scores
from purejaxppo.util.summaries import aligned, brief, count_in

_ADAM = optax.scale_by_adam(eps=1e-8)
_MAX_KL_ERROR = 0.2  # relative to `kl_target`, as in Ziegler et al. (2019)
_ROUNDING = 1e-4  # of the returns' size: advantages that differ by less aren't scaled up


class TuningState(NamedTuple):
    params: dict[str, Any]  # "policy", and with a critic "value_head", and perhaps "critic"
    optimizer: Any
    hparams: Hparams  # its `kl_coef` follows `kl_target`
    return_moments: Moments  # the value head predicts the return standardised by these
    fingerprint: Array  # of the frozen weights
    key: Array
    updates: Array

    def __repr__(self) -> str:
        trained = count_in(self.params, getattr(self.updates, "shape", ()))
        return f"<TuningState: {brief(self.updates)} updates, {trained:,} trained weights>"


class TuningResult(NamedTuple):
    state: TuningState
    metrics: Metrics

    def __repr__(self) -> str:
        scalars = {x: y for x, y in self.metrics.items() if y.ndim == self.metrics["kl"].ndim}
        last = aligned({name: brief(x, (..., -1)) for name, x in scalars.items()})
        return f"{self.state!r}, and at the last update:\n{last}"


class Generations(NamedTuple):
    """What `collect` gives. The arrays are `[batch, response_length]`."""

    episodes: Episodes
    log_probs: Array
    reference_log_probs: Array
    values: Array  # standardised


class _Targets(NamedTuple):
    episodes: Episodes
    log_probs: Array
    advantages: Array
    returns: Array  # standardised


def make_train(config: Config) -> Callable[..., TuningResult]:
    """Build the function that runs all of PPO on a language model. Apply `jax.jit` to it.

    Args:
        config: A `language.Config`.

    Returns:
        `train(key, model, reward, hparams=None)`, which returns `state` and `metrics`. `hparams`
        replaces the config's traced numbers. To sweep, `vmap` with `in_axes=(0, None, None, 0)`.

    Examples:
        >>> settings = language.Config(prompts=["The film was"], total_episodes=64)
        >>> jax.jit(language.make_train(settings))(key, model, classifier).metrics["score"].shape
        (2,)
    """
    check_config(config)

    def train(
        key: Array, model: Model, reward: Reward, hparams: Mapping[str, Any] | None = None
    ) -> TuningResult:
        tuner = Tuner(config, model, reward)

        def update(state: TuningState, _: None) -> tuple[TuningState, Metrics]:
            generations = tuner.collect(state, model, tuner.prompts)
            return tuner.learn(state, model, generations, tuner.score(reward, generations))

        start = tuner.init(key, model, hparams)
        return TuningResult(*jax.lax.scan(update, start, length=config.num_updates))

    return train


def check_config(config: Any) -> None:
    if not isinstance(config, Config):
        raise ValueError(f"config must be a language.Config, but it is {config!r:.80}.")


class Tuner:
    """The steps of an update. It holds no weights, so each step takes the model as an argument."""

    def __init__(self, config: Config, model: Model, reward: Reward) -> None:
        check_model(model)
        check_reward(reward)
        minibatch_size = config.batch_size // config.num_minibatches
        if model.mesh is not None and minibatch_size % model.mesh.size:
            raise ValueError(
                f"The model is on {model.mesh.size} devices, which must divide a minibatch's "
                f"{minibatch_size} responses. Change batch_size or num_minibatches."
            )
        self.config, self.corpus = config, Corpus(config.rows(), model.tokenizer)
        self.prompts = encode_prompts(
            self.corpus.rows,
            model.tokenizer,
            model.architecture.max_positions,
            config.response_length,
        )
        reward.check(self.corpus, config.response_length)

    def init(self, key: Array, model: Model, hparams: Mapping[str, Any] | None) -> TuningState:
        config = self.config
        policy_key, critic_key, key = jax.random.split(plain_key(key), 3)
        what = model.architecture, model.weights, config.lora_rank, config.lora_targets
        params: dict[str, Any] = {"policy": adapters.initial_params(*what, policy_key)}
        if config.baseline == "critic":
            params["critic"] = adapters.initial_params(*what, critic_key)
        if config.baseline != "group":  # its last entry is the bias
            params["value_head"] = jnp.zeros(model.architecture.width + 1, jnp.float32)
        return TuningState(
            params,
            _ADAM.init(params),
            {name: _as_number(name, x) for name, x in config.numbers(hparams).items()},
            initial_moments(jnp.float32(0)),
            fingerprint(model.weights),
            jax.random.key_data(key),
            jnp.int32(0),
        )

    def collect(self, state: TuningState, model: Model, prompts: Any) -> Generations:
        """Sample a batch of responses, and ask the reference and the critic about each token."""
        params, temperature = state.params, state.hparams["temperature"]
        index = self._next_prompts(state)
        index, tokens, mask = model.shard_batch([index, *(jnp.asarray(x)[index] for x in prompts)])
        responses = generation.generate(
            model.architecture,
            model.weights | params["policy"],
            tokens,
            mask,
            _key_for(state, "responses", state.updates),
            self.config.response_length,
            model.tokenizer.eos_ids,
            temperature,
        )
        episodes = Episodes(tokens, mask, responses.tokens, responses.mask, index)
        reference, _ = self._read(model, {}, episodes, temperature)
        values = self._values(model, params, episodes, responses.hidden)
        return Generations(episodes, responses.log_probs, reference, values)

    def score(self, reward: Reward, generations: Generations) -> Array:
        scores = reward.score_episodes(generations.episodes, self.corpus)
        return checked_scores(scores, generations.episodes, self.corpus)

    def learn(
        self, state: TuningState, model: Model, generations: Generations, scores: Array
    ) -> tuple[TuningState, Metrics]:
        """Estimate the advantages, take the gradient steps, and adapt the KL's weight."""
        config, hparams, episodes = self.config, state.hparams, generations.episodes
        mask, ended = episodes.response_mask, has_ended(episodes, model.tokenizer.eos_ids)
        kl = jnp.where(mask, generations.log_probs - generations.reference_log_probs, 0)
        penalised = scores - hparams["missing_eos_penalty"] * ~ended
        rewards = advantages.token_rewards(penalised, hparams["kl_coef"] * kl, mask)

        moments = update_moments(state.return_moments, rewards.sum(1))
        scale = reward_scale(moments)
        values = moments.mean + scale * generations.values
        if config.baseline == "group":
            estimates = advantages.against_group(rewards.sum(1), mask, config.group_size)
        else:
            estimates = advantages.against_values(rewards, values, mask, hparams["gae_lambda"])
        min_std = _ROUNDING * (jnp.abs(scores).mean() + hparams["kl_coef"])
        targets = _Targets(
            episodes,
            generations.log_probs,
            advantages.standardized(estimates, mask, min_std),
            (values + estimates - moments.mean) / scale,
        )
        state, metrics = self._descend(state, model, targets)

        kept = slice(config.num_samples)
        metrics |= {
            "score": scores.mean(),
            "kl": kl.sum(1).mean(),
            "kl_coef": hparams["kl_coef"],
            "entropy": -generations.log_probs.mean(where=mask),
            "response_length": mask.sum(1).mean(),
            "ended": ended.mean(),
            "responses": jnp.where(mask, episodes.response, -1)[kept],
            "response_prompts": episodes.prompt_index[kept],
            "response_scores": scores[kept],
        }
        if config.kl_target is not None:
            error = jnp.clip(
                metrics["kl"] / hparams["kl_target"] - 1, -_MAX_KL_ERROR, _MAX_KL_ERROR
            )
            factor = jnp.exp(error * config.batch_size / hparams["kl_horizon"])
            hparams = hparams | {"kl_coef": hparams["kl_coef"] * factor}
        state = state._replace(hparams=hparams, return_moments=moments, updates=state.updates + 1)
        return state, metrics

    def loss(
        self, params: dict[str, Any], model: Model, hparams: Hparams, old: _Targets, tokens: Array
    ) -> tuple[Array, Metrics]:
        """Sum PPO's loss over a minibatch, and divide by the `tokens` of an average minibatch."""
        mask = old.episodes.response_mask
        log_probs, hidden = self._read(
            model, params["policy"], old.episodes, hparams["temperature"]
        )
        log_ratio = jnp.where(mask, log_probs - old.log_probs, 0)
        ratio = jnp.exp(log_ratio)
        terms = {
            "policy_loss": -clipped_objective(ratio, old.advantages, hparams["clip_eps"]),
            "approx_kl": approx_kl(log_ratio),
            "clip_fraction": jnp.abs(ratio - 1) > hparams["clip_eps"],
        }
        loss = terms["policy_loss"]
        if "value_head" in params:
            values = self._values(model, params, old.episodes, hidden)
            terms["value_loss"] = jnp.square(values - old.returns)
            loss += hparams["vf_coef"] * terms["value_loss"]
        metrics = {name: jnp.where(mask, x, 0).sum() / tokens for name, x in terms.items()}
        metrics["first_ratio_error"] = jnp.abs(ratio - 1).max()
        return jnp.where(mask, loss, 0).sum() / tokens, metrics

    def _descend(
        self, state: TuningState, model: Model, targets: _Targets
    ) -> tuple[TuningState, Metrics]:
        config, hparams = self.config, state.hparams
        tokens = targets.episodes.response_mask.sum() / config.num_minibatches
        share = 1 - state.updates / config.num_updates if config.anneal_lr else 1.0

        def step(carry: Any, rows: Array) -> tuple[Any, Metrics]:
            params, optimizer = carry
            minibatch = model.shard_batch(jax.tree.map(lambda x: x[rows], targets))
            gradient, metrics = jax.grad(self.loss, has_aux=True)(
                params, model, hparams, minibatch, tokens
            )
            norm = optax.tree.norm(gradient)
            clipped = optax.tree.scale(
                1 / jnp.maximum(norm / hparams["max_grad_norm"], 1), gradient
            )
            directions, optimizer = _ADAM.update(clipped, optimizer)
            stepped = {}
            for part, weights in params.items():
                rate = hparams["value_learning_rate" if part == "value_head" else "learning_rate"]
                stepped[part] = optax.tree.add_scale(weights, -share * rate, directions[part])
            return (stepped, optimizer), metrics | {"grad_norm": norm}

        keys = jax.random.split(_key_for(state, "minibatches", state.updates), config.update_epochs)
        orders = jax.vmap(lambda key: jax.random.permutation(key, config.batch_size))(keys)
        minibatches = orders.reshape(config.update_epochs * config.num_minibatches, -1)
        (params, optimizer), steps = jax.lax.scan(
            step, (state.params, state.optimizer), minibatches
        )
        metrics = {name: x.mean() for name, x in steps.items()}
        metrics["first_ratio_error"] = steps["first_ratio_error"][0]
        return state._replace(params=params, optimizer=optimizer), metrics

    def _hidden(self, model: Model, params: Weights, episodes: Episodes) -> Array:
        """Return the hidden state before each token of the responses."""
        tokens, mask = (x[:, :-1] for x in whole_sequences(episodes))
        remat = self.config.gradient_checkpointing
        hidden = decoder.hidden_states(
            model.architecture, model.weights | params, tokens, mask, remat
        )
        return hidden[:, -episodes.response.shape[1] :]

    def _read(
        self, model: Model, params: Weights, episodes: Episodes, temperature: Array
    ) -> tuple[Array, Array]:
        """Return the log-probability of each token of the responses, and the state before it."""
        hidden = self._hidden(model, params, episodes)
        embeddings = decoder.output_embeddings(model.architecture, model.weights | params)
        is_trained = bool(params) and adapters.is_whole(params)
        tokens = episodes.response
        return vocabulary.log_probs(hidden / temperature, embeddings, tokens, is_trained), hidden

    def _values(
        self, model: Model, params: dict[str, Any], episodes: Episodes, hidden: Array
    ) -> Array:
        """Return standardised values, from the policy's `hidden` states or from the critic's."""
        if "value_head" not in params:
            return jnp.zeros(episodes.response.shape, jnp.float32)
        if "critic" in params:
            hidden = self._hidden(model, params["critic"], episodes)
        # The size of hidden states differs a hundredfold between models.
        return unit_rms(hidden) @ params["value_head"][:-1] + params["value_head"][-1]

    def _next_prompts(self, state: TuningState) -> Array:
        """Return the batch's prompts. Each pass over them all is in a new random order."""
        config, count = self.config, len(self.corpus.rows)
        repeats = config.group_size if config.baseline == "group" else 1
        wanted = config.batch_size // repeats
        first_pass, start = jnp.divmod(state.updates * wanted, count)

        def order(index: Array) -> Array:
            return jax.random.permutation(_key_for(state, "prompts", index), count)

        passes = jax.vmap(order)(first_pass + jnp.arange(wanted // count + 2)).ravel()
        return jnp.repeat(jax.lax.dynamic_slice_in_dim(passes, start, wanted), repeats)


def _key_for(state: TuningState, use: str, index: Array) -> Array:
    key = jax.random.wrap_key_data(state.key, impl="threefry2x32")
    key = jax.random.fold_in(key, ("prompts", "responses", "minibatches").index(use))
    return jax.random.fold_in(key, index)


def _as_number(name: str, value: Any) -> Array:
    if jnp.ndim(value):
        raise ValueError(
            f"hparams[{name!r}] has the shape {jnp.shape(value)}. To sweep it, use "
            "jax.vmap(train, in_axes=(0, None, None, 0))."
        )
    if not isinstance(value, jax.core.Tracer):
        value = SETTINGS[name].metadata["check"](name, value)
    return jnp.asarray(value, jnp.float32)
