"""Prints xtask/cases/variants.json: Rax's float64 results for NDCG@k, LambdaRank, tied labels."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rax_losses import ranking
from timing import Case

CALLS: list[tuple[str, Case]] = [
    ("approx_ndcg", {"alpha": 1.0, "top": 1}),
    ("approx_ndcg", {"alpha": 10.0, "top": 5}),
    ("pairwise_logistic", {"lambda_rank": True}),
    ("pairwise_logistic", {"lambda_rank": True, "top": 3}),
    ("pairwise_hinge", {"lambda_rank": True}),
    ("list_mle", {}),
]


def unpadded(name: str, options: Case, scores: Array, labels: Array, mask: Array) -> Array:
    """The mean over lists, each cut to its real items: Rax's top-k cutoff counts padding."""
    rows = zip(scores, labels, mask, strict=True)
    return jnp.stack([ranking(name, options, s[m], t[m], m[m]) for s, t, m in rows]).mean()


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    cases = []
    for lengths in [[7, 5, 2], [41, 17]]:
        shape = (len(lengths), max(lengths))
        scores, labels = rng.normal(size=shape).round(3), rng.integers(0, 4, shape).astype(float)
        mask = rng.permuted(np.arange(shape[1]) < np.array(lengths)[:, None], axis=1)
        for name, options in CALLS:
            function = unpadded if name == "approx_ndcg" else ranking
            loss = jax.value_and_grad(partial(function, name, options))
            value, gradient = loss(*map(jnp.array, (scores, labels, mask)))
            arrays = {"scores": scores, "labels": labels, "mask": mask, "gradient": gradient}
            case = {"function": name, "options": options, "value": float(value)}
            cases.append(json.dumps(case | {key: array.tolist() for key, array in arrays.items()}))
    print("[\n" + ",\n".join(cases) + "\n]")


if __name__ == "__main__":
    main()
