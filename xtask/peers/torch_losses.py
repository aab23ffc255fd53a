"""Times one loss in PyTorch, eager and compiled. Masks stay out of the pairs where they can."""

import json
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from timing import Case, median_ms, request

FAR_BELOW = -1e9


@torch.library.custom_op("peer::stored", mutates_args=())
def stored(values: Tensor) -> Tensor:
    return values.clone()


stored.register_fake(torch.empty_like)
stored.register_autograd(lambda _, gradient: gradient)


def once(values: Tensor) -> Tensor:
    """Keeps the compiler from computing `values` again for every pair, which triples the time."""
    return stored(values) if torch.compiler.is_compiling() else values


def differences(values: Tensor) -> Tensor:
    return values.unsqueeze(-1) - values.unsqueeze(-2)


def smoothed_ranks(scores: Tensor, mask: Tensor, alpha: float) -> Tensor:
    masked = once((-alpha * scores).where(mask, -FAR_BELOW))
    return torch.sigmoid(differences(masked)).sum(-1) + 0.5


def gain_shares(labels: Tensor, mask: Tensor, top: int | None) -> Tensor:
    gains = (torch.exp2(labels) - 1) * mask
    best = gains.sort(descending=True).values[..., :top]
    places = torch.arange(1, best.shape[-1] + 1, device=best.device)
    return gains / (best / torch.log2(1 + places)).sum(-1, keepdim=True).clamp_min(1e-30)


def ndcg(scores: Tensor, labels: Tensor, mask: Tensor, options: Case) -> Tensor:
    alpha, top = options["alpha"], options["top"]
    ranks = smoothed_ranks(scores, mask, alpha)
    terms = gain_shares(labels, mask, top) / torch.log2(1 + ranks)
    if top:
        edge = ranks.detach().topk(top + 1, largest=False).values[..., -2:].mean(-1, keepdim=True)
        is_long = mask.sum(-1, keepdim=True) > top
        terms = terms * torch.sigmoid(alpha * (edge - ranks)).where(is_long, 1.0)
    return terms.sum(-1)


def pairwise(scores: Tensor, labels: Tensor, mask: Tensor, name: str, options: Case) -> Tensor:
    # No comparison with NaN holds.
    compared = once(labels.where(mask, math.nan))
    pairs = compared.unsqueeze(-1) > compared.unsqueeze(-2)
    if name == "pairwise_hinge":
        terms = functional.relu(1 - differences(scores))
    else:
        terms = functional.softplus(differences(-scores))
    if options["lambda_rank"]:
        order = scores.detach().where(mask, FAR_BELOW).argsort(descending=True, stable=True)
        discounts = 1 / torch.log2(2 + order.argsort())
        shares = gain_shares(labels, mask, None)
        terms = terms * (differences(once(shares)) * differences(once(discounts))).abs()
    return (terms * pairs).sum() / pairs.sum().clamp_min(1)


def ranking(name: str, options: Case, labels: Tensor, mask: Tensor, scores: Tensor) -> Tensor:
    if name == "approx_ndcg":
        values = -ndcg(scores, labels, mask, options)
    elif name == "approx_mrr":
        values = -(((labels >= 1) & mask) / smoothed_ranks(scores, mask, options["alpha"])).amax(-1)
    elif name == "softmax":
        values = -(labels * mask * scores.where(mask, FAR_BELOW).log_softmax(-1)).sum(-1)
    elif name == "list_mle":
        order = labels.argsort(descending=True, stable=True).flip(-1)
        rising = scores.where(mask, FAR_BELOW).gather(-1, order)
        values = ((rising.logcumsumexp(-1) - rising) * mask.gather(-1, order)).sum(-1)
    else:
        return pairwise(scores, labels, mask, name, options)
    return values.sum() / mask.any(-1).sum()


def similarity(name: str, options: Case, p: Tensor, t: Tensor, mask: Tensor) -> Tensor:
    if name == "align_dot":
        return (p * t).sum(-1)
    if name == "align_cosine":
        return (p * t).sum(-1) * torch.rsqrt((p * p).sum(-1) * (t * t).sum(-1))
    if name == "align_kl":
        return (p * (torch.log(t + 1e-9) - torch.log(p + 1e-9))).sum(-1)
    if name == "align_mse":
        return -(p - t).square().sum(-1) / mask.sum(-1)
    return ndcg(p, t.detach(), mask, options)


def alignment(
    name: str, options: Case, labels: list[Tensor], mask: Tensor, *maps: Tensor
) -> Tensor:
    questions, mask = torch.arange(len(mask), device=mask.device), mask.unsqueeze(1)
    real = [task.where(mask, 0.0) for task in maps]
    losses = []
    for own, other in [(0, 1), (1, 0)]:
        target = real[other][questions, labels[other]].unsqueeze(1)
        logits = similarity(name, options, real[own], target, mask) / options["temperature"]
        losses.append(functional.cross_entropy(logits, labels[own]))
    return (losses[0] + losses[1]) / 2


def measure(loss: Callable[..., Tensor], inputs: list[Tensor]) -> dict[str, float]:
    def call() -> tuple[Tensor, tuple[Tensor, ...]]:
        value = loss(*inputs)
        gradients = torch.autograd.grad(value, inputs)
        if value.is_cuda:
            torch.cuda.synchronize()
        return value, gradients

    value, gradients = call()
    norm = math.hypot(*(gradient.norm().item() for gradient in gradients))
    return {"ms": median_ms(call), "value": value.item(), "gradient_norm": norm}


def main() -> None:
    case, device, threads = request()
    torch.set_num_threads(threads)
    name, options = case["function"], case["options"]

    def load(key: str) -> Tensor:
        return torch.tensor(case[key], device=device)

    loss: Callable[..., Tensor]
    if name.startswith("align_"):
        labels = [load("answer_labels"), load("rationale_labels")]
        loss = partial(alignment, name, options, labels, load("mask"))
        inputs = [load("answer_maps").requires_grad_(), load("rationale_maps").requires_grad_()]
    else:
        loss = partial(ranking, name, options, load("labels"), load("mask"))
        inputs = [load("scores").requires_grad_()]
    peers = {"torch": loss, "torch.compile": torch.compile(loss)}
    print(json.dumps({peer: measure(function, inputs) for peer, function in peers.items()}))


if __name__ == "__main__":
    main()
