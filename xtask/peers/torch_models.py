"""The two models as one would write them in PyTorch. Each returns scores and attention maps."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from torch_batches import REGION_TYPE, Objects, Text

CHOICES = 4
Sizes = dict[str, Any]


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    return scores.float().masked_fill(~mask, -torch.inf).softmax(-1)


def of_objects(vectors: Tensor, regions: Tensor) -> Tensor:
    """The vector of the object that each token is tied to."""
    questions = torch.arange(len(regions), device=regions.device) // CHOICES
    return functional.embedding(
        questions[:, None] * vectors.shape[1] + regions, vectors.flatten(0, 1)
    )


class Affinity(nn.Module):
    def __init__(self, width: int, other_width: int) -> None:
        super().__init__()
        self.tokens = nn.Linear(width, width, bias=False)
        self.others = nn.Linear(other_width, width, bias=False)

    def forward(self, tokens: Tensor, others: Tensor) -> Tensor:
        return self.tokens(tokens) @ self.others(others).mT * tokens.shape[-1] ** -0.5


class Vanilla(nn.Module):
    def __init__(self, sizes: Sizes, shape: Sizes) -> None:
        super().__init__()
        width, self.dropout = sizes["width"], sizes["dropout"]
        self.object_dropout = nn.Dropout(sizes["object_dropout"])
        self.object_projection = nn.Linear(shape["object_width"], width)
        self.object_norm = nn.LayerNorm(width)
        self.lstm = nn.LSTM(shape["word_width"] + width, width // 2, bidirectional=True)
        # A second bias adds nothing to the model, but would double its updates.
        for bias in (self.lstm.bias_hh_l0, self.lstm.bias_hh_l0_reverse):
            nn.init.zeros_(bias).requires_grad_(False)
        self.state_norm = nn.LayerNorm(width)
        self.object_wise = Affinity(width, width)
        self.token_wise = Affinity(width, 2 * width)
        self.hidden = nn.Linear(5 * width, sizes["head_width"])
        self.output = nn.Linear(sizes["head_width"], 1)

    def read(self, text: Text, vectors: Tensor) -> Tensor:
        inputs = torch.cat([text.values, of_objects(vectors, text.regions)], 2)
        if self.training:
            inputs = inputs * functional.dropout(torch.ones_like(inputs[:, :1]), self.dropout)
        packed = pack_padded_sequence(inputs, text.lengths, batch_first=True, enforce_sorted=False)
        states = self.lstm(packed)[0]
        states = states._replace(data=self.state_norm(states.data))
        return pad_packed_sequence(states, batch_first=True)[0]

    def forward(self, objects: Objects, texts: list[Text]) -> tuple[Tensor, Tensor]:
        vectors = self.object_projection(self.object_dropout(objects.features))
        vectors = self.object_norm(vectors.relu())
        sides = [self.read(text, vectors) for text in texts]
        query, response = (
            states.sum(1) / text.mask.sum(1, keepdim=True)
            for states, text in zip(sides, texts, strict=True)
        )
        states, mask = torch.cat(sides, 1), torch.cat([text.mask for text in texts], 1)
        summary = torch.cat([query, response], 1)

        batch, count, width = vectors.shape
        on_objects = self.object_wise(states.view(batch, -1, width), vectors)
        on_objects = masked_softmax(on_objects, objects.mask[:, None]).view(len(states), -1, count)
        on_tokens = masked_softmax(self.token_wise(states, summary[:, None]).mT, mask[:, None])
        maps = (on_tokens @ on_objects).view(batch, CHOICES, count)
        seen = (maps @ vectors).flatten(0, 1)
        joined = torch.cat([summary, seen, query * seen, response * seen], 1)
        return self.output(self.hidden(joined).relu()).view(batch, CHOICES), maps


class Residual(nn.Module):
    def __init__(self, inputs: int, sizes: Sizes) -> None:
        super().__init__()
        self.dense = nn.Linear(inputs, sizes["width"])
        self.dropout = nn.Dropout(sizes["dropout"])
        self.norm = nn.LayerNorm(sizes["width"], 1e-12)

    def forward(self, update: Tensor, states: Tensor) -> Tensor:
        return self.norm(self.dropout(self.dense(update)) + states)


class Layer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, self.heads, self.dropout = sizes["width"], sizes["heads"], sizes["dropout"]
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.attended = Residual(width, sizes)
        self.intermediate = nn.Linear(width, sizes["inner_width"])
        self.output = Residual(sizes["inner_width"], sizes)

    def forward(self, states: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = (
            projection(states).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        context = functional.scaled_dot_product_attention(
            queries, keys, values, mask[:, None, None], self.dropout * self.training
        )
        states = self.attended(context.transpose(1, 2).flatten(2), states)
        return self.output(functional.gelu(self.intermediate(states)), states), queries, keys


class Uniter(nn.Module):
    def __init__(self, sizes: Sizes, shape: Sizes) -> None:
        super().__init__()
        width = sizes["width"]
        self.word_embeddings = nn.Embedding(shape["token_ids"], width)
        self.position_embeddings = nn.Embedding(512, width)
        self.token_type_embeddings = nn.Embedding(4, width)
        self.img_linear = nn.Linear(shape["object_width"], width)
        self.pos_linear = nn.Linear(7, width)
        self.text_norm, self.img_layer_norm, self.pos_layer_norm, self.region_norm = (
            nn.LayerNorm(width, 1e-12) for _ in range(4)
        )
        self.dropout = nn.Dropout(sizes["dropout"])
        self.layers = nn.ModuleList(Layer(sizes) for _ in range(sizes["layers"]))
        self.pooler = nn.Linear(width, width)
        self.head_hidden = nn.Linear(width, 2 * width)
        self.head_norm = nn.LayerNorm(2 * width, 1e-12)
        self.head_output = nn.Linear(2 * width, 2)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=sizes["init_std"])

    def embed(self, objects: Objects, text: Text) -> tuple[Tensor, Tensor]:
        size = objects.boxes[..., 2:] - objects.boxes[..., :2]
        geometry = torch.cat([objects.boxes, size, size.prod(2, keepdim=True)], 2)
        regions = self.region_norm(
            self.img_layer_norm(self.img_linear(objects.features))
            + self.pos_layer_norm(self.pos_linear(geometry))
            + self.token_type_embeddings.weight[REGION_TYPE]
        )
        words = self.text_norm(
            self.word_embeddings(text.values)
            + self.position_embeddings.weight[: text.values.shape[1]]
            + self.token_type_embeddings(text.types)
        )
        return regions, words + of_objects(regions, text.regions) * (text.regions > 0)[..., None]

    def forward(self, objects: Objects, texts: list[Text]) -> tuple[Tensor, Tensor]:
        regions, words = self.embed(objects, texts[0])
        batch, count, width = regions.shape
        regions, real = (t.repeat_interleave(CHOICES, 0) for t in (regions, objects.mask))
        states = torch.cat([words[:, :1], regions, words[:, 1:]], 1)
        mask = torch.cat([texts[0].mask[:, :1], real, texts[0].mask[:, 1:]], 1)
        # As in UNITER, the gap between regions and text is closed, leaving one padded end.
        order = (~mask).byte().argsort(dim=1, stable=True)[:, : int(mask.sum(1).max())]
        states = self.dropout(states.gather(1, order[..., None].expand(-1, -1, width)))
        mask = mask.gather(1, order)
        for layer in self.layers:
            states, queries, keys = layer(states, mask)

        scores = queries[:, :, :1] @ keys[:, :, 1 : 1 + count].mT * keys.shape[3] ** -0.5
        maps = masked_softmax(scores[:, :, 0], real[:, None]).mean(1)
        hidden = self.head_norm(self.head_hidden(self.pooler(states[:, 0]).tanh()).relu())
        return self.head_output(hidden)[:, 1].view(batch, CHOICES), maps.view(batch, CHOICES, -1)
