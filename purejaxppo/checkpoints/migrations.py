"""Converting the arrays of an earlier checkpoint format to the current one.

Each step works only with stored names, so renaming something in the source changes nothing here.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from purejaxppo.agent.observations import Field
from purejaxppo.checkpoints.names import as_name, split_vector
from purejaxppo.core.normalize import EARLIER_OBS_CLIP

Arrays = dict[str, np.ndarray]


def migrated(arrays: Arrays, manifest: Mapping[str, Any]) -> Arrays:
    """Apply every step from the manifest's format version to the current one."""
    if manifest["format_version"] < 2:
        arrays = _from_version_1(arrays, manifest["config"])
    return _from_version_2(arrays) if manifest["format_version"] < 3 else arrays


def with_masks(arrays: Arrays, fields: Sequence[Field]) -> Arrays:
    """Add the action masks that earlier releases ignored, such as Hanabi's and Gymnasium's.

    Every action counts as legal until the next step brings the true mask.
    """
    places = [index for index, field in enumerate(fields) if not field.is_mask]
    if sum(name.startswith("envs/obs/") for name in arrays) != len(places):
        return arrays

    def renumbered(found: re.Match[str]) -> str:
        return f"{found[1]}{places[int(found[2])]}"

    rows = arrays["envs/obs/0"].shape[:-1]
    masks = {f"envs/obs/{i}": np.ones((*rows, x.size), x.dtype) for i, x in enumerate(fields)}
    numbered = re.compile(r"(^envs/obs/|obs_moments/)(\d+)")
    return masks | {numbered.sub(renumbered, name): x for name, x in arrays.items()}


def _from_version_2(arrays: Arrays) -> Arrays:
    """Add the reward peak, and the observation clip, which in version 2 was a constant.

    Version 2 also lacks `configured/`. That needs the environment, so `read_state` adds it.
    """
    clip = np.full(arrays["updates"].shape, EARLIER_OBS_CLIP, np.float32)
    if "return_moments/mean" in arrays:
        peak = (f"reward_peak/{name}" for name in ("size", "quiet", "patience"))
        arrays = arrays | dict.fromkeys(peak, np.zeros_like(clip))
    normalisers = (re.fullmatch(r"((?:.*/)?obs_moments/\d+)/mean", name) for name in arrays)
    return arrays | {f"{found[1]}/clip": clip for found in normalisers if found}


def _from_version_1(stored: Arrays, config: Mapping[str, Any]) -> Arrays:
    """Rename JAX's paths to stored names, and split each of Adam's moments by parameter."""
    arrays = {as_name(path): array for path, array in stored.items()}
    algorithm, has_extra_steps = config.get("algorithm"), config.get("extra_critic_steps")
    state = "algorithm_state/0" if has_extra_steps else "algorithm_state"
    renames = {"algorithm_state/1": "critic_optimizer"} if has_extra_steps else {}
    if algorithm in ("ppo_penalty", "a3c", "reinforce"):
        renames |= {
            f"{state}/opt_state": "optimizer",
            f"{state}/factor": "algorithm/beta_factor",
            f"{state}/stale": "algorithm/stale_params",
            f"{state}/baseline": "algorithm/baseline",
        }
    else:
        renames[state] = "optimizer"
    # A reward model may be anywhere, even among an environment's parameters.
    for model in [x.rpartition("/")[0] for x in arrays if x.endswith("/_termination_reward")]:
        renames[f"{model}/_net"] = f"{model}/network"
        renames[f"{model}/_termination_reward"] = f"{model}/termination_reward"
    renames |= {
        "reward_state/common/opt_state": "reward/common/optimizer",
        "reward_state": "reward",
        "key_data": "key",
        "update_index": "updates",
    }
    for old, new in renames.items():
        arrays = {_renamed(name, old, new): array for name, array in arrays.items()}

    def shapes(folder: str, under: str = "") -> dict[str, tuple[int, ...]]:
        """Return the parameters' shapes, in the order in which Adam's vector holds them."""
        found = (name for name in arrays if name.startswith(folder))
        agents = arrays["updates"].ndim
        return {under + x.removeprefix(folder): arrays[x].shape[agents:] for x in found}

    of_critic = shapes("params/critic/")
    of_discriminator = shapes("reward/common/others/potential/params/", "potential/")
    of_discriminator |= shapes("reward/common/model/network/params/", "reward/")
    trained = {"reward/common/optimizer": of_discriminator}
    if config.get("optimizer", "adam") == "adam":
        trained["optimizer"] = of_critic if algorithm == "trpo" else shapes("params/")
        trained["critic_optimizer"] = of_critic
    for optimizer, params in trained.items():
        for old, new in (("mean", "first_moment"), ("mean_square", "second_moment")):
            if (vector := arrays.pop(f"{optimizer}/{old}", None)) is not None:
                pieces = {f"{optimizer}/{new}/{name}": shape for name, shape in params.items()}
                arrays |= split_vector(vector, pieces)
    return arrays


def _renamed(name: str, old: str, new: str) -> str:
    return new + name.removeprefix(old) if f"{name}/".startswith(f"{old}/") else name
