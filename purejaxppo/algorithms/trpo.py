"""Trust region policy optimisation (Schulman et al., 2015)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.base import Algorithm, replay
from purejaxppo.algorithms.critic import critic_steps, init_critic_optimizer
from purejaxppo.core.types import ActorOutput, Batch, Hparams, Metrics, Params, PyTree, TrainState
from purejaxppo.envs import EnvSpec
from purejaxppo.extensions.minibatch import Steps
from purejaxppo.util.loops import bounded_while
from purejaxppo.util.replicas import mean_across

_SHRINK = 0.7  # of the step, each time that the line search refuses it
_TOLERANCE = 1e-5  # of the residual, relative to the gradient


class TRPOAlgorithm(Algorithm):
    """The policy takes one natural-gradient step, and the optimiser trains the critic alone."""

    def check(self, env: EnvSpec) -> None:
        if names := self.extensions.with_losses:
            raise ValueError(
                f"The extension {names[0]} adds a loss, but algorithm='trpo' takes a "
                "natural-gradient step on its own objective alone. Use 'ppo'."
            )

    def init(self, state: TrainState) -> TrainState:
        return state.replace(opt_state=init_critic_optimizer(self, state))

    def learn(
        self, state: TrainState, policy: Policy, batch: Batch, key: Array
    ) -> tuple[TrainState, Metrics]:
        params, actor_metrics = self._natural_step(policy, batch, state.hparams)
        policy = policy.replace(params=params)
        steps = self.config.update_epochs * self.config.num_minibatches
        result = critic_steps(self, policy, state.opt_state, batch, state.hparams, key, steps)
        critic_metrics = result.metrics.summary()
        actor_metrics["skipped_steps"] += critic_metrics["skipped_steps"]
        state = state.replace(params=result.params, opt_state=result.opt_state)
        return state, critic_metrics | actor_metrics

    def _natural_step(
        self, policy: Policy, batch: Batch, hparams: Hparams
    ) -> tuple[Params, Metrics]:
        start, unflatten = ravel_pytree({x: policy.params[x] for x in ("actor", "shared")})
        old, max_kl = batch.transposed(), hparams["algorithm.max_kl"]

        def actor_at(weights: Array) -> ActorOutput:
            return replay(policy, policy.params | unflatten(weights), batch)[0].actor

        def measure(actor: ActorOutput) -> tuple[Array, Metrics]:
            steps = Steps(policy.actions, actor, old)
            gain, entropy = (steps.ratio * steps.advantage).mean(), steps.entropy.mean()
            metrics = {"policy_loss": -gain, "entropy": entropy, "approx_kl": steps.kl.mean()}
            return gain + hparams["ent_coef"] * entropy, metrics

        # The Fisher matrix is J^T H J, with H the KL's curvature in the actor's outputs. So the
        # network runs once, and each product only goes through its Jacobian and back.
        actor, forwards = jax.linearize(actor_at, start)
        backwards = jax.linear_transpose(forwards, start)
        curvature = jax.linearize(jax.grad(lambda x: measure(x)[1]["approx_kl"]), actor)[1]

        def fisher_times(vector: Array) -> Array:
            product = mean_across(backwards(curvature(forwards(vector)))[0])
            return jnp.asarray(product + hparams["algorithm.damping"] * vector)

        measured, actor_gradient = jax.value_and_grad(measure, has_aux=True)(actor)
        (before, metrics), gradient = mean_across((measured, backwards(actor_gradient)[0]))
        direction = _conjugate_gradients(fisher_times, gradient, self.settings.cg_steps)
        step = direction * jnp.sqrt(2 * max_kl / (direction @ fisher_times(direction)))

        def attempt(fraction: Array) -> tuple[Array, Array]:
            after, moved = mean_across(measure(actor_at(start + fraction * step)))
            return (after > before) & (moved["approx_kl"] <= max_kl), moved["approx_kl"]

        fraction, accepted, kl = _line_search(attempt, self.settings.line_search_steps, start)
        metrics["approx_kl"] = jnp.where(accepted, kl, 0)
        metrics["grad_norm"] = jnp.linalg.norm(gradient)
        metrics["skipped_steps"] = (~jnp.isfinite(metrics["grad_norm"] + before)).astype(jnp.int32)
        return policy.params | unflatten(
            jnp.where(accepted, start + fraction * step, start)
        ), metrics


def _conjugate_gradients(times: Callable[[Array], Array], target: Array, limit: int) -> Array:
    """Find the `x` for which `times(x)` is `target`, as nearly as `limit` steps can."""

    def solve(times: Callable[[Array], Array], target: Array) -> Array:
        def step(progress: PyTree) -> PyTree:
            x, residual, direction, error = progress
            product = times(direction)
            length = error / _dot(direction, product)
            residual -= length * product
            left = _dot(residual, residual)
            return x + length * direction, residual, residual + left / error * direction, left

        error = _dot(target, target)
        first = jnp.zeros_like(target), target, target, error
        return bounded_while(lambda x: x[-1] > _TOLERANCE**2 * error, step, first, limit)[0]

    # A while loop has no reverse derivative, so this supplies that of the solution.
    solution: Array = jax.lax.custom_linear_solve(times, target, solve, symmetric=True)
    return solution


def _dot(first: Array, second: Array) -> Array:
    return jnp.vdot(first, second, precision="highest")


def _line_search(
    attempt: Callable[[Array], tuple[Array, Array]], limit: int, reads: Array
) -> tuple[Array, Array, Array]:
    """Return the last fraction of the step that was tried, whether it was accepted, and its KL."""

    def try_next(progress: PyTree) -> PyTree:
        tried = progress[0]
        return jax.lax.stop_gradient((tried + 1, *attempt(_SHRINK**tried)))

    first = jnp.float32(0), jnp.array(False), jnp.float32(0)
    tried, accepted, kl = bounded_while(lambda x: ~x[1], try_next, first, limit, reads)
    return _SHRINK ** (tried - 1), accepted, kl
