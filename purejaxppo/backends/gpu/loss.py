"""`PPO.loss` in Triton, for one tile, with its gradient for the network's outputs written out."""

import triton
import triton.language as tl

from purejaxppo.backends.gpu.layers import gather

_ILLEGAL = tl.constexpr(-1e30)  # as in `masked`
_HALF_LOG_TAU = tl.constexpr(0.9189385332046727)


@triton.jit
def actor_loss(
    outputs: tl.tensor,
    log_std: tl.tensor,
    samples: tl.tuple,
    index: tl.tensor,
    hparams: tl.tensor,
    plan: tl.constexpr,
) -> tl.tuple:
    """Return each sample's gradients for `outputs` and `log_std`, and its metrics."""
    _, actions, masks, log_probs, advantages, _, _ = samples
    eps, ent_coef = tl.load(hparams), tl.load(hparams + 2)
    size: tl.constexpr = plan.actor.outputs
    columns = tl.arange(0, plan.actor.width)[None, :]
    real = columns < size

    if plan.log_std is None:
        legal = real
        if plan.masked:
            legal = gather(masks, index, size, plan.actor.width) != 0
        # Padding gets a lower logit still, to have no probability even if no action is legal.
        logits = tl.where(legal, outputs, tl.where(real, _ILLEGAL, 2 * _ILLEGAL))
        logits -= tl.max(logits, 1)[:, None]
        logits -= tl.log(tl.sum(tl.exp(logits), 1))[:, None]
        chances, chosen = tl.exp(logits), columns == tl.load(actions + index)[:, None]
        log_prob, entropy = tl.sum(tl.where(chosen, logits, 0.0), 1), -tl.sum(chances * logits, 1)
    else:
        inverse_std = tl.exp(-log_std)[None, :]
        noise = (gather(actions, index, size, plan.actor.width) - outputs) * inverse_std
        log_scale = tl.sum(log_std) + size * _HALF_LOG_TAU
        log_prob, entropy = -0.5 * tl.sum(noise * noise, 1) - log_scale, log_scale + 0.5 * size

    log_ratio, advantage = log_prob - tl.load(log_probs + index), tl.load(advantages + index)
    ratio = tl.exp(log_ratio)
    plain, clipped = ratio * advantage, tl.minimum(tl.maximum(ratio, 1 - eps), 1 + eps) * advantage
    is_clipped = clipped < plain
    by_log_prob = tl.where(is_clipped, 0.0, -plain)[:, None]

    if plan.log_std is None:
        by_outputs = by_log_prob * (chosen.to(tl.float32) - chances)
        by_outputs += ent_coef * chances * (logits + entropy[:, None])
        by_outputs, by_log_std = tl.where(legal, by_outputs, 0.0), tl.zeros_like(outputs)
    else:
        by_outputs = by_log_prob * noise * inverse_std
        by_log_std = tl.where(real, by_log_prob * (noise * noise - 1) - ent_coef, 0.0)

    # Near a ratio of 1, `ratio - 1 - log_ratio` is mostly rounding error, so use its Taylor series.
    series = log_ratio * log_ratio * (1 / 2 + log_ratio * (1 / 6 + log_ratio / 24))
    approx_kl = tl.where(tl.abs(log_ratio) < 0.05, series, ratio - 1 - log_ratio)
    policy_loss, outside = -tl.where(is_clipped, clipped, plain), tl.abs(ratio - 1) > eps
    return by_outputs, by_log_std, (policy_loss, entropy, approx_kl, outside.to(tl.float32))


@triton.jit
def critic_loss(
    outputs: tl.tensor, samples: tl.tuple, index: tl.tensor, hparams: tl.tensor, plan: tl.constexpr
) -> tl.tuple:
    """Return each sample's gradient for `outputs`, whose column 0 is the value, and its loss."""
    _, _, _, _, _, targets, values = samples
    eps, vf_coef = tl.load(hparams), tl.load(hparams + 1)
    value, target = tl.sum(outputs, 1), tl.load(targets + index)
    loss, slope = (value - target) * (value - target), 2 * vf_coef * (value - target)
    if plan.clip_value:
        old = tl.load(values + index)
        error = old + tl.where(value > old, eps, -eps) - target
        is_clipped = (tl.abs(value - old) > eps) & (error * error > loss)
        loss, slope = tl.where(is_clipped, error * error, loss), tl.where(is_clipped, 0.0, slope)
    return tl.where(tl.arange(0, outputs.shape[1])[None, :] == 0, slope[:, None], 0.0), loss
