"""The host's loop around a tuning run: progress, metrics, checkpoints and resuming."""

import hashlib
import json
import shlex
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from purejaxppo.config import checks
from purejaxppo.language.config import Config
from purejaxppo.language.model import Model
from purejaxppo.language.rewards import Reward
from purejaxppo.language.runs import folder as files
from purejaxppo.language.runs.folder import Arrays
from purejaxppo.language.train import Tuner, TuningState, check_config
from purejaxppo.runs.store.folder import check_is_free
from purejaxppo.util.signals import deferred, unsaved_work
from purejaxppo.util.storage import LOCK, PathLike, local_path, open_locked, write_bytes


def tune(
    config: Config,
    model: Model,
    reward: Reward,
    out: PathLike,
    *,
    seed: int = 0,
    resume: bool = False,
    progress: bool = True,
    checkpoint_seconds: float = 60,
) -> Model:
    """Tune a model in a run folder, with metrics, samples and checkpoints as it goes.

    Args:
        config: A `language.Config`.
        model: The `Model` to start from, which is also the reference.
        reward: As for `make_train`.
        out: The run's folder. The tuned model ends up in its `model`.
        seed: What the run's random key derives from.
        resume: Whether to continue the run in `out`, if there is one. It must have the same
            config, seed and weights.
        progress: Whether to show a bar with the score and the KL.
        checkpoint_seconds: The time between checkpoints.

    Returns:
        The tuned `Model`.

    Examples:
        >>> settings = language.Config(prompts=["The film was"], total_episodes=64)
        >>> tuned = language.tune(settings, model, classifier, "runs/kind", progress=False)
        >>> sorted(path.name for path in Path("runs/kind").glob("m*"))
        ['metrics.csv', 'model']
    """
    run = TuningRun(config, model, reward, local_path(out), seed)
    return run.finish({}, resume, progress, checkpoint_seconds)


class TuningRun:
    def __init__(self, config: Config, model: Model, reward: Reward, path: Path, seed: int) -> None:
        check_config(config)
        self._tuner, self._seed = Tuner(config, model, reward), checks.seed("seed", seed)
        self._config, self._model, self._reward, self._path = config, model, reward, path
        self._history: list[Arrays] = []

    def finish(
        self, sources: Mapping[str, Any], resume: bool, progress: bool, checkpoint_seconds: float
    ) -> Model:
        """Train to the end. `sources` tell `purejaxppo resume` how to load the model and reward."""
        path, seconds = self._path, checks.number(0)("checkpoint_seconds", checkpoint_seconds)
        record = self._record() | {"sources": sources, "checkpoint_seconds": seconds}
        state = self._tuner.init(jax.random.key(self._seed), self._model, None)
        how = _how_to_resume(path, sources)
        if (path / files.RECORD).exists() and not resume:
            raise ValueError(f"{path} already has a run, which is never overwritten. {how}")
        if not (path / files.RECORD).exists() and not files.is_half_created(path, self._config):
            check_is_free(path)
        path.mkdir(parents=True, exist_ok=True)
        with closing(open_locked(path / LOCK)):
            if (path / files.RECORD).exists():
                self._check_is_same(record)
                stored, self._history = files.read_checkpoint(path)
                state = _restored(state, stored) if stored else state
            else:
                files.create(path, self._config, record)
            self._rewrite_logs()
            try:
                state = self._train(state, progress, seconds)
            except BaseException as error:
                error.add_note(f"The run's last checkpoint is whole. {how}")
                raise
            tuned = self._model.with_state(state)
            if not (path / files.MODEL).exists():
                tuned.save(path / files.MODEL)
        return tuned

    def _train(self, state: TuningState, progress: bool, seconds: float) -> TuningState:
        config, tuner, model = self._config, self._tuner, self._model
        # The reward is called between two programs, so its errors are ordinary Python errors.
        collect, learn = jax.jit(tuner.collect), jax.jit(tuner.learn)
        prompts, saved_at = jax.device_put(tuner.prompts), time.monotonic()
        saved = len(self._history)
        bar = tqdm(
            total=config.num_updates * config.batch_size,
            initial=saved * config.batch_size,
            unit=" episodes",
            disable=not progress,
        )
        with deferred() as stop, unsaved_work(), bar:
            try:
                while len(self._history) < config.num_updates and not stop.requested():
                    state = self._placed(state)
                    generations = collect(state, model, prompts)
                    scores = tuner.score(self._reward, generations)
                    after, metrics = learn(state, model, generations, scores)
                    metrics = jax.device_get(metrics)
                    if not np.isfinite(metrics["grad_norm"]):
                        raise ValueError(
                            f"The gradient is not finite in update {len(self._history)}. Start "
                            "again with a lower learning_rate."
                        )
                    state = after
                    self._history.append(metrics)
                    self._log(len(self._history) - 1)
                    text = f"score {metrics['score']:.3g}, KL {metrics['kl']:.3g}"
                    bar.set_postfix_str(text, refresh=False)
                    bar.update(config.batch_size)
                    if time.monotonic() >= saved_at + seconds:
                        saved, saved_at = self._save(state), time.monotonic()
            finally:
                if int(state.updates) == len(self._history) > saved:
                    self._save(state)
        return state

    def _placed(self, state: TuningState) -> TuningState:
        """Put each array of the state where the first update had it, as a resume does.

        XLA may return them split another way, which would mean another program and other rounding.
        """
        if (mesh := self._model.mesh) is None:
            return state
        whole, weights = jax.NamedSharding(mesh, jax.P()), self._model.weights

        def place(path: Any, array: Any) -> Any:
            weight = weights.get(getattr(path[-1], "key", ""))
            return jax.device_put(array, whole if weight is None else weight.sharding)

        placed: TuningState = jax.tree.map_with_path(place, state)
        return placed

    def _save(self, state: TuningState) -> int:
        files.write_checkpoint(self._path, jax.device_get(_by_name(state)), self._history)
        return len(self._history)

    def _record(self) -> dict[str, Any]:
        return {
            "settings": json.loads(json.dumps(self._config.settings())),
            "seed": self._seed,
            "digests": {
                "prompts": hashlib.sha256(files.prompts_file(self._config)).hexdigest(),
                "model": _digest(self._model),
                "reward": _digest(self._reward),
            },
        }

    def _check_is_same(self, record: Mapping[str, Any]) -> None:
        stored = files.read_record(self._path)
        now, then = (x["settings"] | x["digests"] | {"seed": x["seed"]} for x in (record, stored))
        if changed := [name for name in then if now.get(name) != then[name]]:
            raise ValueError(
                f"{self._path} was started with another {', '.join(changed)}. Give the same again, "
                "or use a new folder."
            )

    def _rewrite_logs(self) -> None:
        """Drop whatever a killed process logged after its last checkpoint."""
        lines = [self._lines(update) for update in range(len(self._history))]
        for name in (files.METRICS, files.SAMPLES):
            write_bytes(self._path / name, b"".join(x[name] for x in lines))

    def _log(self, update: int) -> None:
        for name, lines in self._lines(update).items():
            with (self._path / name).open("ab") as file:
                file.write(lines)

    def _lines(self, update: int) -> dict[str, bytes]:
        """Return what one update adds to each of the two logs."""
        metrics, rows = self._history[update], self._tuner.corpus.rows
        row: dict[str, Any] = {"update": update, "episodes": (update + 1) * self._config.batch_size}
        row |= {name: x for name, x in sorted(metrics.items()) if not x.ndim}
        header = "" if update else f"{','.join(row)}\n"
        columns = (metrics[name] for name in ("response_prompts", "responses", "response_scores"))
        samples = [
            {
                "update": update,
                "prompt": rows[index].columns["prompt"],
                "response": self._model.decode(tokens),
                "score": float(score),
            }
            for index, tokens, score in zip(*columns, strict=True)
        ]
        return {
            files.METRICS: f"{header}{','.join(map(str, row.values()))}\n".encode(),
            files.SAMPLES: files.as_json_lines(samples),
        }


def _by_name(state: TuningState) -> dict[str, Any]:
    """Name the state's arrays. These names are stored, so they must not change."""
    adam, moments = state.optimizer, state.return_moments
    tree = {
        "params": state.params,
        "optimizer": {"steps": adam.count, "first_moment": adam.mu, "second_moment": adam.nu},
        "hparams": state.hparams,
        "return_moments": {"mean": moments.mean, "var": moments.var, "weight": moments.weight},
        "key": state.key,
        "updates": state.updates,
    }
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def _restored(fresh: TuningState, stored: Arrays) -> TuningState:
    leaves, structure = jax.tree.flatten(fresh)
    for name, index in _by_name(jax.tree.unflatten(structure, range(len(leaves)))).items():
        if name not in stored or stored[name].shape != leaves[index].shape:
            raise ValueError(f"The checkpoint is not this run's: its {name} doesn't fit.")
        leaves[index] = jax.numpy.asarray(stored[name])
    restored: TuningState = jax.tree.unflatten(structure, leaves)
    return restored


def _digest(tree: Model | Reward) -> str:
    digest = hashlib.sha256(tree.choices().encode())
    for leaf in jax.tree.leaves(tree):
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()


def _how_to_resume(path: Path, sources: Mapping[str, Any]) -> str:
    if not sources:
        return "To go on, call tune with resume=True."
    again = ["--reward", sources["reward"]] if sources["reward_is_code"] else []
    return f"To go on: {shlex.join(['purejaxppo', 'resume', str(path), *again])}"
