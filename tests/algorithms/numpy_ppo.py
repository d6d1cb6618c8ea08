"""PPO in float64 NumPy, with loops and finite differences. It shares no code with the package."""

import numpy as np
from scipy.special import log_softmax
from scipy.stats import norm


def leaves(tree):
    for value in tree.values():
        yield from leaves(value) if isinstance(value, dict) else [value]


class NumpyPPO:
    def __init__(self, config, params, first_obs):
        self.config, self.params = config, params
        self.seen_obs, self.seen_returns, self.first_obs = [], [], first_obs
        self.running_return = np.zeros(config.num_envs)
        self.first_moment = self.second_moment = self.steps = self.updates = 0

    def forward(self, obs):
        if self.config.normalize_obs:
            seen = np.concatenate(self.seen_obs) if self.seen_obs else None
            mean, std = (self.first_obs.mean(0), 1) if seen is None else (seen.mean(0), seen.std(0))
            obs = (obs - mean) / std
            obs = np.where(
                abs(obs) > 10, np.sign(obs) * (10 + np.log(np.maximum(abs(obs) - 9, 1))), obs
            )

        def through(part, x):
            for name, layer in sorted(self.params[part].items()):
                if name != "log_std":
                    x = x @ layer["kernel"] + layer["bias"]
                    x = x if name == "output" else np.tanh(x)
            return x

        trunk = through("shared", obs)
        return through("actor", trunk), through("critic", trunk)[..., 0]

    def log_prob_and_entropy(self, obs, action):
        location, _ = self.forward(obs)
        if "log_std" in self.params["actor"]:
            std = np.exp(self.params["actor"]["log_std"])
            entropy = np.sum(np.log(std) + np.log(2 * np.pi * np.e) / 2)
            return norm.logpdf(action, location, std).sum(-1), entropy
        log_probs = log_softmax(location, axis=-1)
        chosen = log_probs[np.arange(len(action)), action[:, 0].astype(int)]
        return chosen, -(np.exp(log_probs) * log_probs).sum(-1).mean()

    def scaled(self, rewards, ended):
        for reward, end in zip(rewards, ended, strict=True):
            self.running_return = self.config.gamma * self.running_return + reward
            self.seen_returns.extend(self.running_return)
            self.running_return = np.where(end, 0, self.running_return)
        scale = max(np.std(self.seen_returns), 0.1 * abs(np.mean(self.seen_returns)))
        return rewards / scale if self.config.normalize_reward else rewards

    def terms(self, obs, action, old_log_prob, old_value, advantage, target):
        eps = self.config.clip_eps
        log_prob, entropy = self.log_prob_and_entropy(obs, action)
        ratio, value = np.exp(log_prob - old_log_prob), self.forward(obs)[1]
        error = (value - target) ** 2
        if self.config.clip_value:
            held = np.clip(value, old_value - eps, old_value + eps)
            error = np.maximum(error, (held - target) ** 2)
        objective = np.minimum(ratio * advantage, np.clip(ratio, 1 - eps, 1 + eps) * advantage)
        return {
            "policy_loss": -objective.mean(),
            "value_loss": error.mean(),
            "entropy": entropy,
            "approx_kl": np.mean(ratio - 1 - np.log(ratio)),
            "clip_fraction": np.mean(abs(ratio - 1) > eps),
        }

    def gradient(self, minibatch):
        weights = {"policy_loss": 1, "value_loss": self.config.vf_coef}
        weights["entropy"] = -self.config.ent_coef
        slopes = []
        for leaf in leaves(self.params):
            for index in np.ndindex(leaf.shape):
                centre, sides = leaf[index], []
                for shift in (1e-6, -1e-6):
                    leaf[index] = centre + shift
                    terms = self.terms(*minibatch)
                    sides.append(sum(weight * terms[name] for name, weight in weights.items()))
                leaf[index] = centre
                slopes.append((sides[0] - sides[1]) / 2e-6)
        return np.array(slopes)

    def adam(self, gradient, rate):
        self.steps += 1
        self.first_moment = 0.9 * self.first_moment + 0.1 * gradient
        self.second_moment = 0.999 * self.second_moment + 0.001 * gradient**2
        direction = self.first_moment / (1 - 0.9**self.steps)
        direction /= np.sqrt(self.second_moment / (1 - 0.999**self.steps)) + 1e-5
        for leaf in leaves(self.params):
            leaf -= rate * direction[: leaf.size].reshape(leaf.shape)
            direction = direction[leaf.size :]

    def update(self, minibatches, obs, action, reward, terminated, truncated, next_obs):
        """Learn from one time-major rollout, and return the metrics."""
        config = self.config
        ended = np.logical_or(terminated, truncated)
        final = terminated if config.bootstrap_truncation else ended
        reward = self.scaled(reward, ended)
        value, next_value = self.forward(obs)[1], self.forward(next_obs)[1]
        advantage, later = np.zeros_like(value), 0
        for t in reversed(range(config.num_steps)):
            delta = reward[t] + config.gamma * next_value[t] * (1 - final[t]) - value[t]
            later = advantage[t] = delta + config.gamma * config.gae_lambda * ~ended[t] * later
        target = advantage + value
        if config.normalize_advantages:
            advantage = (advantage - advantage.mean()) / advantage.std()

        obs, action = np.concatenate(obs), np.concatenate(action)
        old_log_prob, _ = self.log_prob_and_entropy(obs, action)
        batch = (obs, action, old_log_prob, value.ravel(), advantage.ravel(), target.ravel())
        rate = config.learning_rate * (1 - config.anneal_lr * self.updates / config.num_updates)
        history = []
        for rows in minibatches:
            minibatch = [field[rows] for field in batch]
            gradient = self.gradient(minibatch)
            size = np.linalg.norm(gradient)
            history.append({**self.terms(*minibatch), "grad_norm": size})
            if config.target_kl and history[-1]["approx_kl"] > config.target_kl:
                break
            self.adam(gradient * min(1, config.max_grad_norm / size), rate)

        self.seen_obs.append(obs)
        self.updates += 1
        return {
            **{name: np.mean([step[name] for step in history]) for name in history[0]},
            "explained_variance": 1 - np.var(target - value) / np.var(target),
            "learning_rate": rate,
            "episodes": ended.sum(),
        }
