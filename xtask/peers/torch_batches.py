"""Padded batches, from ready-made tokens and the memory-mapped feature stores."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Pieces = list[list[int]]
QUESTION_TYPE, REGION_TYPE, ANSWER_TYPE, RATIONALE_TYPE = range(4)


class Store:
    def __init__(self, folder: Path) -> None:
        self.per_shard = json.loads((folder / "store.json").read_text())["entries_per_shard"]
        shards = [safe_open(path, "pt") for path in sorted(folder.glob("shard-*"))]
        self.values = [shard.get_slice("values") for shard in shards]
        self.offsets = [shard.get_tensor("offsets").tolist() for shard in shards]

    def __getitem__(self, index: int) -> Tensor:
        shard, entry = divmod(index, self.per_shard)
        start, end = self.offsets[shard][entry : entry + 2]
        return self.values[shard][start:end]


@dataclass
class Objects:
    features: Tensor
    boxes: Tensor
    mask: Tensor


@dataclass
class Text:
    """One padded row per candidate."""

    values: Tensor
    regions: Tensor
    types: Tensor
    mask: Tensor
    lengths: Tensor


class Batches:
    def __init__(self, folder: Path, plan: dict[str, Any], device: str) -> None:
        self.questions, self.shape, self.device = plan["questions"], plan["shape"], device
        self.regions = Store(folder / "regions")
        self.words = Store(folder / "words") if self.shape["word_width"] else None
        self.tokens = [
            [[self.lay_out(*candidate) for candidate in task] for task in question["tasks"]]
            for question in self.questions
        ]

    def lay_out(self, question: Pieces, given: Pieces, response: Pieces) -> list[Tensor]:
        """Rows of id, region and type: a query and a response, or UNITER's one sequence."""
        if self.words:
            return [torch.tensor([[*p, 0] for p in side]) for side in (question + given, response)]
        opening, separator = [self.shape["class_id"], 0], [self.shape["separator_id"], 0]
        parts = [([opening, *question], QUESTION_TYPE)]
        if given:
            parts.append(([separator, *given], ANSWER_TYPE))
        parts.append(([separator, *response, separator], RATIONALE_TYPE if given else ANSWER_TYPE))
        return [torch.tensor([[*piece, kind] for pieces, kind in parts for piece in pieces])]

    def pad(self, rows: list[Tensor]) -> Tensor:
        return pad_sequence(rows, batch_first=True).to(self.device, non_blocking=True)

    def mask(self, lengths: Tensor) -> Tensor:
        return (torch.arange(int(lengths.max())) < lengths[:, None]).to(self.device)

    def objects(self, asked: list[int]) -> Objects:
        questions = [self.questions[index] for index in asked]
        rows = self.pad([self.regions[q["image"]][: q["objects"]] for q in questions]).float()
        counts = torch.tensor([question["objects"] for question in questions])
        return Objects(rows[..., 4:], rows[..., :4], self.mask(counts))

    def texts(self, asked: list[int], task: int) -> list[Text]:
        sides = 2 if self.words else 1
        tokens, words = [], []
        for index in asked:
            own = [side for candidate in self.tokens[index][task] for side in candidate]
            tokens += own
            if self.words:
                words += self.words[2 * index + task].split([len(side) for side in own])
        texts = []
        for side in range(sides):
            ids, regions, types = self.pad(tokens[side::sides]).unbind(2)
            values = self.pad(words[side::sides]).float() if self.words else ids
            lengths = torch.tensor([len(row) for row in tokens[side::sides]])
            texts.append(Text(values, regions, types, self.mask(lengths), lengths))
        return texts

    def labels(self, asked: list[int]) -> Tensor:
        return torch.tensor([self.questions[index]["labels"] for index in asked]).T.to(self.device)
