"""Times one loss in Rax under `jit`. Rax has no alignment loss, so that one is plain JAX."""

import json
import math
from functools import partial

import jax
import jax.numpy as jnp
import rax
from jax import Array

from timing import Case, median_ms, request


def ranking(name: str, options: Case, scores: Array, labels: Array, mask: Array) -> Array:
    top = options.get("top")
    if name.startswith("approx_"):
        metric = rax.ndcg_metric if name == "approx_ndcg" else rax.mrr_metric
        smoothed = rax.approx_t12n(metric, temperature=1 / options["alpha"])
        return smoothed(scores, labels, where=mask, topn=top)
    if name.startswith("pairwise_"):
        loss = getattr(rax, f"{name}_loss")
        if not options.get("lambda_rank"):
            return loss(scores, labels, where=mask)
        weights = partial(rax.dcg_lambdaweight, topn=top, normalize=True)
        # Rax multiplies these weights by the padded length.
        return loss(scores, labels, where=mask, lambdaweight_fn=weights) / scores.shape[-1]
    plain = {"list_mle": rax.listmle_loss, "softmax": rax.softmax_loss}
    return plain[name](scores, labels, where=mask)


def similarity(name: str, options: Case, p: Array, t: Array, mask: Array) -> Array:
    if name == "align_dot":
        return (p * t).sum(-1)
    if name == "align_cosine":
        return (p * t).sum(-1) * jax.lax.rsqrt((p * p).sum(-1) * (t * t).sum(-1))
    if name == "align_kl":
        return (p * (jnp.log(t + 1e-9) - jnp.log(p + 1e-9))).sum(-1)
    if name == "align_mse":
        return -jnp.square(p - t).sum(-1) / mask.sum(-1)
    smoothed = rax.approx_t12n(rax.ndcg_metric, temperature=1 / options["alpha"])
    t, mask = (jnp.broadcast_to(array, p.shape) for array in (jax.lax.stop_gradient(t), mask))
    return -smoothed(p, t, where=mask, reduce_fn=None)


def alignment(
    name: str, options: Case, maps: list[Array], labels: list[Array], mask: Array
) -> Array:
    questions, mask = jnp.arange(len(mask)), mask[:, None]
    real = [jnp.where(mask, task, 0.0) for task in maps]
    losses = []
    for own, other in [(0, 1), (1, 0)]:
        target = real[other][questions, labels[other]][:, None]
        logits = similarity(name, options, real[own], target, mask) / options["temperature"]
        losses.append(-jax.nn.log_softmax(logits)[questions, labels[own]].mean())
    return (losses[0] + losses[1]) / 2


def main() -> None:
    case, device, _ = request()
    jax.config.update("jax_platforms", device)
    name, mask = case["function"], jnp.array(case["mask"])
    if name.startswith("align_"):
        tasks = ["answer", "rationale"]
        maps, labels = (
            [jnp.array(case[f"{t}_{key}"]) for t in tasks] for key in ["maps", "labels"]
        )
        loss, inputs = partial(alignment, name, case["options"]), [maps, labels, mask]
    else:
        loss = partial(ranking, name, case["options"])
        inputs = [jnp.array(case["scores"]), jnp.array(case["labels"]), mask]

    step = jax.jit(jax.value_and_grad(loss))
    value, gradients = step(*inputs)
    norm = math.hypot(*(float(jnp.linalg.norm(part)) for part in jax.tree.leaves(gradients)))
    ms = median_ms(lambda: jax.block_until_ready(step(*inputs)))
    print(json.dumps({"rax": {"ms": ms, "value": float(value), "gradient_norm": norm}}))


if __name__ == "__main__":
    main()
