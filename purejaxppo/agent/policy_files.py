"""A policy as one `.npz` file, without pickle. `docs/formats.md` describes it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.agent.distributions import (
    ActionArray,
    BoxActions,
    DiscreteActions,
    MultiDiscreteActions,
)
from purejaxppo.agent.families import AnyActions, distribution_of, space_of, with_distribution
from purejaxppo.agent.mixed import Actions, MixedActions, boxes_in
from purejaxppo.agent.networks import Network
from purejaxppo.agent.networks.builtin import ActorCritic
from purejaxppo.agent.networks.custom import CustomNetwork
from purejaxppo.agent.networks.layers import ConvolutionShape
from purejaxppo.agent.networks.modules import as_module
from purejaxppo.agent.networks.teams import TeamNetwork
from purejaxppo.agent.networks.tower import Layers
from purejaxppo.agent.observations import MASK, Field, Observations
from purejaxppo.config import LSTM, Transformer, built_in_name, check_field
from purejaxppo.core.normalize import EARLIER_OBS_CLIP, Moments
from purejaxppo.core.types import PyTree
from purejaxppo.util.errors import name_of, summarize
from purejaxppo.util.storage import FORMAT_VERSIONS, DamagedError, parse_json, read_npz, write_npz

_DESCRIPTION = "policy.json"  # the archive's entry that describes all the others
_CELLS: dict[str, Any] = {"lstm": LSTM, "transformer": Transformer}


def check_is_one(policy: Any) -> None:
    """Raise `ValueError` unless `policy` is a single `Policy`, and not a batch of them."""
    if _shape_mismatch(policy.params, policy.network):
        raise ValueError(
            "These parameters don't fit the network. If this is a batch of policies, pick one: "
            "jax.tree.map(lambda x: x[0], policy)."
        )


def write_policy(path: Path, policy: Any, role: Mapping[str, Any] | None = None) -> None:
    """Write a `Policy` to `path`, replacing any file there in one step.

    Args:
        path: The file to write.
        policy: One agent's policy, or the network of a reward model, which has the same form.
        role: For a reward model, its settings, which are stored beside the network.
    """
    check_is_one(policy)
    arrays: dict[str, Any] = {}

    def store(array: Any) -> dict[str, str]:
        arrays[name := f"array_{len(arrays)}"] = np.asarray(array)
        return {"array": name, "dtype": arrays[name].dtype.name}

    observations, distribution = policy.observations, distribution_of(policy.actions)
    fields = observations.nested(observations.fields, with_added_mask=False)
    description = {
        "format_version": FORMAT_VERSIONS["policy"],
        "observations": _encode(fields, _describe_field),
        "added_mask": _encode(observations.added_mask, _describe_field),
        "actions": _describe_actions(space_of(policy.actions), store),
        "action_array": policy.action_array and asdict(policy.action_array),
        "distribution": {"own": name_of(distribution)} if callable(distribution) else distribution,
        "network": _describe_network(policy.network),
        "reward_model": role,
        "has_critic": policy.network.has_critic,
        "params": _encode(policy.params, store),
        "obs_moments": _encode(policy.obs_moments, store),
        "return_moments": _encode(policy.return_moments, store),
        "epsilon": _encode(policy.epsilon, store),
    }
    arrays[_DESCRIPTION] = np.frombuffer(json.dumps(description).encode(), np.uint8)
    write_npz(path, arrays)


def read_policy(
    path: Path, custom_network: Any, custom_distribution: Any = None
) -> tuple[dict[str, Any], Any]:
    """Read a file that `write_policy` wrote, in this format or an earlier one.

    Returns:
        The arguments of `Policy`, by name, and the `role` that the file was written with.

    Raises:
        DamagedError: If the file is not a saved policy.
        ValueError: If a custom network or distribution is missing, or doesn't fit the file.
    """
    if path.is_dir():
        raise ValueError(f"{path} is a folder. For a run's policy: purejaxppo export --format npz.")
    try:
        arrays = read_npz(path)
        text = arrays[_DESCRIPTION].tobytes()
    except (DamagedError, KeyError) as error:
        raise DamagedError(f"{path} is damaged, or is not a saved policy: {error}") from error
    description = parse_json(text, "policy", path)
    try:
        distribution = _read_distribution(description.get("distribution"), custom_distribution)
        fields = _policy_fields(description, arrays, custom_network, distribution)
        return fields, description.get("reward_model")
    except (KeyError, TypeError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged: {summarize(error)}") from error


def _policy_fields(
    description: Mapping[str, Any], arrays: Mapping[str, Any], custom: Any, distribution: Any
) -> dict[str, Any]:
    def load(entry: Mapping[str, str], _: object = None) -> jax.Array:
        return jnp.asarray(arrays[entry["array"]].view(jnp.dtype(entry["dtype"])))

    fields, structure = jax.tree.flatten(_decode(description["observations"], _read_field))
    mask = _decode(description.get("added_mask"), _read_field, (MASK,))
    observations = Observations(tuple(fields), structure).with_mask(mask)
    action_array = description.get("action_array")
    actions = with_distribution(_read_actions(description["actions"], load), distribution)
    params, obs_moments, return_moments = (
        _decode(description[name], load) for name in ("params", "obs_moments", "return_moments")
    )
    if obs_moments and description["format_version"] < 2:  # which didn't store the clip
        obs_moments = tuple(x and (*x, jnp.float32(EARLIER_OBS_CLIP)) for x in obs_moments)
    inputs = observations if obs_moments is None else observations.normalized()
    network = _read_network(description["network"], custom, inputs, actions)
    network = network.with_critic(bool(description.get("has_critic", True)))
    if mismatch := _shape_mismatch(params, network):
        raise ValueError(f"network= is not the one that this policy was trained with: {mismatch}.")
    return {
        "params": params,
        "obs_moments": obs_moments and tuple(x and Moments(*x) for x in obs_moments),
        "return_moments": return_moments and Moments(*return_moments),
        "actions": actions,
        "observations": observations,
        "network": network,
        "epsilon": _decode(description.get("epsilon"), load),
        "action_array": action_array and ActionArray(**_with_tuples(action_array)),
    }


def _shape_mismatch(params: PyTree, network: Network) -> str | None:
    """Say how the shapes of `params` differ from the network's, or return None if they don't."""
    inputs = network.observations.batch_shapes(1)
    fresh = jax.eval_shape(lambda inputs: network.init(jax.random.key(0), inputs), inputs)
    expected, got = (jax.tree.map(lambda x: x.shape, tree) for tree in (fresh, params))
    return None if got == expected else f"it has shapes {expected}, not {got}"


def _encode(tree: PyTree, encode_leaf: Callable[[Any], Any]) -> Any:
    """Convert a tree to JSON. A dict becomes a list of pairs, since its keys may be numbers."""
    if isinstance(tree, Mapping):
        return {"dict": [[key, _encode(item, encode_leaf)] for key, item in tree.items()]}
    if isinstance(tree, tuple):
        return {"tuple": [_encode(item, encode_leaf) for item in tree]}
    return None if tree is None else encode_leaf(tree)


def _decode(entry: Any, decode_leaf: Callable[[Any, Any], Any], path: tuple[Any, ...] = ()) -> Any:
    """Undo `_encode`. `decode_leaf` gets each leaf's entry and its path in the tree."""
    if entry is None:
        return None
    if "dict" in entry:
        return {key: _decode(item, decode_leaf, (*path, key)) for key, item in entry["dict"]}
    if "tuple" in entry:
        return tuple(_decode(x, decode_leaf, (*path, i)) for i, x in enumerate(entry["tuple"]))
    return decode_leaf(entry, path)


def _describe_field(field: Field) -> dict[str, Any]:
    entry = asdict(field) | {"dtype": jnp.dtype(field.dtype).name}
    del entry["path"]  # the field's position in the tree gives its path
    return entry


def _read_field(entry: Mapping[str, Any], path: tuple[Any, ...]) -> Field:
    return Field(path, **_with_tuples(entry) | {"dtype": jnp.dtype(entry["dtype"])})


def _with_tuples(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(x) if isinstance(x, list) else x for name, x in entry.items()}


def _describe_actions(actions: Actions, store: Callable[[Any], Any]) -> dict[str, Any]:
    if isinstance(actions, MixedActions):
        numbered = jax.tree.unflatten(actions.structure, range(len(actions.parts)))
        return {
            "kind": "mixed",
            "parts": [_describe_actions(x, store) for x in actions.parts],
            "nesting": _encode(numbered, lambda index: {"part": index}),
            "arrays": [array and asdict(array) for array in actions.arrays],
        }
    if isinstance(actions, MultiDiscreteActions):
        return {"kind": "tuple", "parts": [_describe_actions(x, store) for x in actions.parts]}
    dtype = jnp.dtype(actions.dtype).name
    if isinstance(actions, DiscreteActions):
        return {"kind": "discrete", "size": actions.size, "start": actions.start, "dtype": dtype}
    bounds = {"low": store(actions.low), "high": store(actions.high)}
    return {"kind": "box", **bounds, "dtype": dtype, "squashed": actions.squashed}


def _read_actions(entry: Mapping[str, Any], load: Callable[[Any], jax.Array]) -> Any:
    if entry["kind"] == "mixed":
        return MixedActions(
            tuple(_read_actions(part, load) for part in entry["parts"]),
            jax.tree.structure(_decode(entry["nesting"], lambda leaf, _: leaf["part"])),
            tuple(array and ActionArray(**_with_tuples(array)) for array in entry["arrays"]),
        )
    if entry["kind"] == "tuple":
        return MultiDiscreteActions(tuple(_read_actions(part, load) for part in entry["parts"]))
    dtype = jnp.dtype(entry["dtype"])
    if entry["kind"] == "discrete":
        return DiscreteActions(entry["size"], dtype, entry.get("start", 0))
    low, high = load(entry["low"]), load(entry["high"])
    return BoxActions(low, high, low.shape, dtype, entry["squashed"])


def _read_distribution(entry: Any, custom: Any) -> Any:
    if isinstance(entry, dict) and not callable(custom):
        raise ValueError(
            f"This policy records its distribution, {entry['own']}, by name only. Pass it as the "
            "argument distribution=, as you gave it to Config."
        )
    if not isinstance(entry, dict) and callable(custom):
        raise ValueError("This policy has a built-in distribution, so leave out distribution=.")
    return custom if callable(custom) else check_field("distribution", entry or "gaussian")


def _describe_network(network: Any) -> dict[str, Any]:
    if isinstance(network, TeamNetwork):
        return {"teams": network.teams, "member": _describe_network(network.member)}
    if isinstance(network, CustomNetwork):
        return {"own": str(network.module)}
    cell = network.layers.cell
    return {
        "shared_trunk": network.shared_trunk,
        "hidden_sizes": network.layers.hidden_sizes,
        "critic_hidden_sizes": network.critic_sizes,
        "state_dependent_std": network.state_dependent_std,
        "activation": network.layers.activation,
        "layer_norm": network.layers.layer_norm,
        "convolutions": network.layers.convolutions,
        "image_shape": network.layers.image_shape,
        "residual": network.layers.residual,
        "memory_size": network.layers.memory_size,
        "cell": cell and {"name": built_in_name("network", cell), **asdict(cell)},
    }


def _read_network(
    entry: Mapping[str, Any], custom: Any, observations: Observations, actions: AnyActions
) -> Network:
    if "teams" in entry:
        teams = tuple((name, tuple(members)) for name, members in entry["teams"])
        return TeamNetwork(_read_network(entry["member"], custom, observations, actions), teams)
    continuous = bool(boxes_in(actions))
    if "own" in entry:
        if custom is None:
            raise ValueError(
                f"This policy records its network, {entry['own']}, by name only. Pass it as the "
                "argument network=, as you gave it to Config."
            )
        network = CustomNetwork(as_module(custom), observations, actions.size, continuous)
        network.check()
        return network
    if custom is not None:
        raise ValueError("This policy has a built-in network, so leave out the argument network=.")
    cell = {**(entry.get("cell") or {})}
    critic_sizes = entry.get("critic_hidden_sizes")
    layers = Layers(
        hidden_sizes=tuple(entry["hidden_sizes"]),
        # Checked, because the name is looked up as a function and the file may be anyone's.
        activation=check_field("activation", entry["activation"]),
        layer_norm=entry["layer_norm"],
        convolutions=tuple(
            tuple(ConvolutionShape(*layer) for layer in stack) for stack in entry["convolutions"]
        ),
        memory_size=entry["memory_size"],
        cell=_CELLS[cell.pop("name")](**cell) if cell else None,
        image_shape=tuple(entry["image_shape"]) if entry.get("image_shape") else None,
        residual=bool(entry.get("residual")),
    )
    return ActorCritic(
        observations,
        layers,
        shared_trunk=entry["shared_trunk"],
        action_size=actions.size,
        continuous=continuous,
        critic_sizes=None if critic_sizes is None else tuple(critic_sizes),
        state_dependent_std=bool(entry.get("state_dependent_std")),
    )
