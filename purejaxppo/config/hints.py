"""What other libraries call our settings: SB3, CleanRL, Brax, Rejax, JaxMARL and PureJaxRL."""

from collections.abc import Iterable
from difflib import get_close_matches

_THEIR_NAMES = {
    "env": "env_id env_name environment task",
    "total_timesteps": "num_timesteps total_steps total_env_steps timesteps n_timesteps",
    "num_envs": "n_envs num_actors",
    "num_steps": "n_steps unroll_length rollout_length",
    "update_epochs": "num_epochs n_epochs epochs ppo_epochs num_updates_per_batch",
    "num_minibatches": "n_minibatches nminibatches num_mini_batches",
    "learning_rate": "lr",
    "gamma": "discount discounting discount_factor",
    "gae_lambda": "lam lambda gae_lam",
    "clip_eps": "clip_range clip_coef clipping_epsilon clip_param clip_ratio",
    "ent_coef": "entropy_cost entropy_coef entropy_coeff",
    "vf_coef": "value_coef value_loss_coef vf_loss_coefficient",
    "max_grad_norm": "grad_clip clip_grad_norm",
    "initial_std": "init_noise_std",
    "schedules": "lr_schedule learning_rate_schedule schedule",
    "schedules.learning_rate.desired_kl": "desired_kl",
    "eval_episodes": "num_eval_envs n_eval_episodes",
    "randomize": "randomise randomization_fn domain_randomization",
    "privileged_critic": "central_critic centralized_critic asymmetric_critic",
    "log_info": "info_keywords",
    "clip_value": "clip_vloss clip_range_vf",
    "normalize_advantages": "norm_adv normalize_advantage",
    "normalize_obs": "normalize_observations norm_obs",
    "normalize_reward": "normalize_rewards norm_reward reward_scaling",
    "hidden_sizes": "hidden_layer_sizes net_arch hidden_size fc_dim_size layer_size hidden_dim",
    "critic_hidden_sizes": "value_hidden_layer_sizes critic_hidden_dims",
    "activation": "activation_fn",
    "network": "policy",
    "network.size": "gru_hidden_dim",
    "seeds": "num_seeds n_seeds",
    "seed": "rng_seed",
}
_OURS = {theirs: ours for ours, names in _THEIR_NAMES.items() for theirs in names.split()}
_NO_COUNTERPART = {
    "Give num_minibatches instead: num_envs * num_steps over the minibatch's size": "batch_size",
    "Give total_timesteps instead": "num_iterations n_updates",
    "Set hidden_sizes and activation": "agent_kwargs policy_kwargs network_factory",
    "The time limit is among env_params, usually as max_steps_in_episode": "episode_length",
    "Give eval_every instead: the updates between two evaluations": "eval_freq num_evals",
    "Remove it, and track a run with wandb, tensorboard or a callback": (
        "track wandb_mode wandb_project_name wandb_entity entity project exp_name tensorboard_log"
    ),
    "JAX chooses the device, so remove it": "cuda device torch_deterministic",
}
_ADVICE = {theirs: advice for advice, names in _NO_COUNTERPART.items() for theirs in names.split()}
_OF_THE_CALL = {
    "seed": "It is no setting: call train with jax.random.key(seed), or runs.train with seed=",
    "seeds": "It is no setting: vmap train over split keys, or call runs.train with seeds=",
}


def unknown_keys(what: str, keys: Iterable[object], choices: Iterable[str]) -> ValueError:
    """Return one error for all of `keys`, each with what was probably meant."""
    choices = list(choices)
    each = " ".join(f"Unknown {what} {key!r}.{hint(key, choices)}" for key in keys)
    return ValueError(f"{each} The choices are: {', '.join(choices)}.")


def hint(key: object, choices: list[str]) -> str:
    """Suggest a name: by meaning if another library has this key, or else by spelling."""
    name = str(key).lower().replace("-", "_")
    ours = _OURS.get(name, name)
    if ours in choices:
        return f" Did you mean {ours!r}?"
    if advice := _ADVICE.get(name) or _OF_THE_CALL.get(ours):
        return f" {advice}."
    if ours in _THEIR_NAMES:
        return f" Our name for it is {ours!r}, which can't be set here."
    return "".join(f" Did you mean {x!r}?" for x in get_close_matches(name, choices, 1, 0.6))
