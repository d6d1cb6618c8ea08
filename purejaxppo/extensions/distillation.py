"""`Distill`: learning to act as a teacher does, in the states that the student itself visits."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.agent import history
from purejaxppo.agent.distributions import DiscreteActions, masked
from purejaxppo.agent.families import AnyActions, distribution_of, space_of
from purejaxppo.agent.fitting import describe_space
from purejaxppo.agent.mixed import boxes_in, legal_outputs
from purejaxppo.agent.policy import Policy, outputs_for
from purejaxppo.agent.policy_files import check_is_one
from purejaxppo.core.carries import repeated, reset_where
from purejaxppo.core.types import ActorOutput, PyTree
from purejaxppo.extensions.minibatch import Minibatch
from purejaxppo.extensions.update import Update
from purejaxppo.util.errors import name_of


@dataclass(frozen=True, eq=False)
class Distill:
    """An extension that adds KL(teacher, student) to the loss (Schmitt et al., 2018).

    The student acts, and the teacher says what it would have done. The teacher may see more than
    the student does, and either may have a history or a memory.

    Args:
        teacher: A `Policy` with the student's actions and kind of distribution.
        teacher_obs: A function from one step's raw observation, with its privileged part, to the
            teacher's. By default the teacher gets the whole observation. That has the student's
            `obs_noise`, and any drawn values on the scale of the student's `randomize`.
        coef: The weight of the KL.
        advantage_coef: The weight of the advantages. At 0 the student only imitates. Above it, the
            student also learns from rewards, which helps where it can't know what the teacher does.

    Examples:
        >>> train = make_train(config.replace(extensions=[Distill(policy, advantage_coef=0.0)]))
    """

    teacher: Policy
    _: KW_ONLY
    teacher_obs: Callable[[PyTree], PyTree] | None = None
    coef: float = 1.0
    advantage_coef: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.teacher, Policy):
            raise ValueError(
                "Distill needs a Policy, from Trainer.policy or load_policy, not "
                f"{type(self.teacher).__name__}."
            )
        check_is_one(self.teacher)

    def init(self, update: Update) -> dict[str, Any]:
        _check_same_actions(self.teacher.actions, update.policy.actions)
        carry = self.teacher.initial_carry()
        return {"per_env": repeated(carry, update.num_envs)} if jax.tree.leaves(carry) else {}

    def after_rollout(self, update: Update) -> dict[str, Any]:
        layout, initial = update.policy.observations, self.teacher.initial_carry()
        flat = layout.flatten(update.obs)
        obs = history.frame_layout(layout).unflatten(history.frame_at(layout, flat, -1))
        if self.teacher_obs:
            obs = jax.vmap(jax.vmap(self.teacher_obs))(obs)

        def step(carry: PyTree, now: tuple[PyTree, Array]) -> tuple[PyTree, ActorOutput]:
            actor, carry = self._advice(now[0], carry)
            return reset_where(now[1], carry, initial), actor

        if update.per_env is None:
            changes, actor = {}, self._advice(obs, initial)[0]
        else:
            carry, actor = jax.lax.scan(step, update.per_env, (obs, update.ended))
            changes = {"per_env": carry}
        # A teacher with an observation of its own may not have seen the student's action mask.
        legal = legal_outputs(update.policy.actions, layout, flat)
        advice = ActorOutput(masked(actor.location, legal), actor.log_std)
        return changes | {"data": advice}

    def after_advantages(self, update: Update) -> dict[str, Any]:
        return {"advantage": self.advantage_coef * update.advantage}

    def loss(self, update: Update, minibatch: Minibatch) -> dict[str, Any]:
        kl = update.policy.actions.kl(minibatch.data, minibatch.action_distribution)
        # The teacher's advice is for the real steps, and not for their mirror images.
        kl = jnp.where(minibatch.rollout_weight > 0, minibatch.rollout_weight * kl, 0)
        return {"loss": self.coef * kl, "metrics": {"distill/kl": kl}}

    def _advice(self, obs: PyTree, carry: PyTree) -> tuple[ActorOutput, PyTree]:
        try:
            outputs = outputs_for(self.teacher, obs, carry)
        except ValueError as error:
            raise ValueError(
                f"the teacher can't read this observation. {error} Pass teacher_obs=, a function "
                "such as lambda obs: obs['privileged']. If the teacher saw randomize's draws, set "
                "privileged_critic=True."
            ) from error
        shape = outputs.actor.location.shape
        return jax.tree.map(lambda x: jnp.broadcast_to(x, shape), outputs.actor), outputs.carry


def _check_same_actions(teacher: AnyActions, student: AnyActions) -> None:
    """Refuse a teacher whose outputs would mean other actions to the student."""

    def settings(actions: AnyActions) -> dict[str, Any]:
        space, distribution = space_of(actions), distribution_of(actions)
        found: dict[str, Any] = {
            "distribution": name_of(distribution) if callable(distribution) else distribution
        }
        parts, boxes = getattr(space, "parts", [space]), boxes_in(space)
        found["actions"] = describe_space(space)
        found["first actions"] = [x.start for x in parts if isinstance(x, DiscreteActions)]
        found["squash_actions"] = any(box.squashed for box in boxes)
        if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(boxes)):
            found["action bounds"] = [np.array([x.low, x.high]).tolist() for x in boxes]
        return found

    theirs = settings(teacher)
    for name, own in settings(student).items():
        if theirs.get(name, own) != own:
            raise ValueError(f"the teacher has {name} {theirs[name]}, but the student has {own}.")
