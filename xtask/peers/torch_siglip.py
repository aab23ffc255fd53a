"""A vector for each box from one pass of SigLIP, in PyTorch."""

import math

import torch
from torch import Tensor, nn


def coverage(boxes: Tensor, patches: int) -> Tensor:
    """The share of each patch that each box covers. Corners are shares of the image."""
    side = math.isqrt(patches)
    cells = torch.arange(side, device=boxes.device)
    starts, ends = (boxes * side)[:, :, None].split(2, dim=1)
    columns, rows = (ends.minimum(cells + 1) - starts.maximum(cells)).clamp(min=0).unbind(1)
    return (rows[:, :, None] * columns[:, None, :]).flatten(1)


def pool_regions(head: nn.Module, patches: Tensor, boxes: Tensor) -> Tensor:
    """The pooling head, with the logarithm of each box's coverage added to its logits."""
    queries, bias = head.probe.expand(1, len(boxes), -1), coverage(boxes, len(patches)).log()
    keys = patches[None]
    pooled = head.attention(queries, keys, keys, attn_mask=bias, need_weights=False)[0][0]
    return pooled + head.mlp(head.layernorm(pooled))
