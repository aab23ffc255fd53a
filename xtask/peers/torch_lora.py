"""PyTorch's side of `bench-train`'s SmolVLM rows: transformers with PEFT.

In the usual way, each candidate is a padded row with its own copy of the prompt, and the model
returns all logits. With `shares_prefix`, a task's choices follow one prompt behind a mask, and only
the scored tokens get logits. Either way the image's tokens come from the store.
"""

import json
from dataclasses import dataclass
from typing import Any

import torch
import transformers as tf
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import torch_smolvlm as smolvlm
from torch_batches import Batches, Store
from torch_rounds import Round
from torch_train import Trainer, measure


@dataclass
class Row:
    question: int
    ids: Tensor
    positions: Tensor
    # 0 in the prompt, and then each reply's number.
    parts: Tensor
    # The states that predict a token, that token, and its reply.
    scored: Tensor
    # What takes the place of each image token: one of the image's, or a pooled object after those.
    seen: Tensor


class LoraTrainer(Trainer):
    def __init__(self, round_: Round, plan: dict[str, Any]) -> None:
        folder, self.model = round_.settings["text"]["model"], round_.settings["model"]
        # It would list the image tower's weights, which the generated model lacks.
        tf.logging.set_verbosity_error()
        tf.logging.disable_progress_bar()
        tf.AttentionInterface.register("keeping", self.attend)
        network = tf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        del network.model.vision_model
        self.decoder, self.head = network.model.text_model, network.lm_head
        self.decoder.config._attn_implementation = "keeping"
        adapted = smolvlm.with_adapters(network, self.model["rank"], self.model["alpha"])
        super().__init__(round_, Batches(round_.folder, plan, round_.device), adapted)
        self.shares_prefix, self.questions = plan["shares_prefix"], plan["questions"]
        self.images = Store(round_.folder / "images")
        self.tokenizer = tf.AutoTokenizer.from_pretrained(folder)
        self.image_id, self.end = self.ids(f"{smolvlm.IMAGE}<end_of_utterance>")
        self.rows = [
            [self.lay_out(q, task) for task in range(2)] for q in range(len(self.questions))
        ]
        self.kept: list[Tensor] = []
        # Of the last task's choices, `[questions, 4]`.
        self.writing_losses = torch.zeros(0)

    def ids(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False).input_ids)

    def boxes(self, question: int) -> Tensor:
        return self.batches.regions[self.questions[question]["image"]][:, :4].float()

    def lay_out(self, question: int, task: int) -> list[list[Row]]:
        """The rows with the image and the query, and those without."""
        tokens, boxes = len(self.images[0]), self.boxes(question)
        candidates = [
            [smolvlm.write(spans, self.model["tags"], boxes) for spans in candidate if spans]
            for candidate in self.questions[question]["spans"][task]
        ]

        def row(turns: list[tuple[str, list[int]]], replies: list[tuple[str, list[int]]]) -> Row:
            ids = self.ids(smolvlm.prompt(self.tokenizer, [text for text, _ in turns], tokens))
            start, positions, parts = len(ids), list(range(len(ids))), [0] * len(ids)
            scored = []
            for number, (text, _) in enumerate(replies):
                own = self.ids(f" {text}")
                before = [start - 1, *range(len(ids), len(ids) + len(own))]
                pairs = zip(before, [*own, self.end], strict=True)
                scored += [(at, id_, number) for at, id_ in pairs if id_ != self.image_id]
                ids, parts = ids + own, parts + [number + 1] * len(own)
                positions += range(start, start + len(own))
            pooled = [tokens + tag for _, objects in turns + replies for tag in objects]
            seen = [*range(tokens if turns else 0), *pooled]
            lists = [ids, positions, parts, scored, seen]
            return Row(
                question, *(torch.tensor(x, dtype=torch.long, device=self.device) for x in lists)
            )

        replies = [candidate[-1] for candidate in candidates]
        groups = [replies] if self.shares_prefix else [[reply] for reply in replies]
        return [[row(turns, group) for group in groups] for turns in (candidates[0][:-1], [])]

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        **options: float,
    ) -> tuple[Tensor, None]:
        """Fused attention, beside the weights of the few heads that give the maps."""
        for layer, head in sorted(self.model["maps"]):
            if layer == module.layer_idx:
                keys = key[:, head // module.num_key_value_groups]
                scores = query[:, head] @ keys.mT * options["scaling"]
                self.kept.append(scores.float().masked_fill(~mask[:, 0], -1e4).softmax(2))
        return sdpa_attention_forward(module, query, key, value, mask, **options)

    def run(self, rows: list[Row], tables: dict[int, Tensor]) -> tuple[Tensor, Tensor]:
        """Each reply's log-likelihood, and the rows' parts."""
        ids = pad_sequence([row.ids for row in rows], True)
        parts = pad_sequence([row.parts for row in rows], True, -1)
        states = self.decoder.embed_tokens(ids)
        states[ids == self.image_id] = torch.cat([tables[row.question][row.seen] for row in rows])
        self.kept.clear()
        states = self.decoder(
            inputs_embeds=states,
            attention_mask=((parts[:, None] == 0) | (parts[:, None] == parts[..., None])).tril()[
                :, None
            ],
            position_ids=pad_sequence([row.positions for row in rows], True),
            use_cache=False,
        ).last_hidden_state
        numbers = torch.cat([torch.full_like(r.scored[:, 0], n) for n, r in enumerate(rows)])
        places, targets, replies = torch.cat([row.scored for row in rows]).T
        if self.shares_prefix:
            logits = self.head(states[numbers, places])
        else:
            logits = self.head(states)[numbers, places]
        each = 4 if self.shares_prefix else 1
        losses = functional.cross_entropy(logits.float(), targets, reduction="none")
        return losses.new_zeros(len(rows) * each).index_add(
            0, numbers * each + replies, -losses
        ), parts

    def forward(self, asked: list[int]) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        images = [self.images[self.questions[q]["image"]].to(self.device).float() for q in asked]
        tokens = len(images[0])
        covered = [smolvlm.coverage(self.boxes(q).to(self.device), tokens) for q in asked]
        tables = {
            question: torch.cat([image, (own / own.sum(1, keepdim=True) @ image).float()])
            for question, image, own in zip(asked, images, covered, strict=True)
        }
        outputs = []
        for task in range(2):
            seeing, blind = (
                [row for q in asked for row in self.rows[q][task][kind]] for kind in range(2)
            )
            found, parts = self.run(seeing, tables)
            first = int((seeing[0].ids == self.image_id).int().argmax())
            weights = torch.stack(self.kept, 1)[..., first : first + tokens]
            replies = functional.one_hot(parts.clamp(min=0))[..., 1:].float()
            attention = torch.einsum("rqc,rhqt->rcht", replies, weights).reshape(
                len(asked), 4, -1, tokens
            )
            maps = [
                smolvlm.on_objects(*pair).movedim(2, 0)
                for pair in zip(attention, covered, strict=True)
            ]
            scores = (found - self.run(blind, tables)[0]).view(-1, 4) / self.model["temperature"]
            lengths = torch.cat([row.scored[:, 2].bincount() for row in seeing])
            self.writing_losses = (-found / lengths).view(-1, 4)
            outputs.append((scores, pad_sequence(maps, True).movedim(1, 3)))
        return outputs, self.batches.mask(torch.tensor([len(own) for own in covered]))

    def loss(self, asked: list[int]) -> Tensor:
        loss, labels = super().loss(asked), self.batches.labels(asked)[1]
        writing = self.writing_losses.gather(1, labels[:, None]).mean()
        return loss + self.settings["train"]["writing_weight"] * writing

    def load(self, weights: dict[str, Tensor]) -> None:
        for name, parts in smolvlm.factors(self.networks).items():
            ours = weights[f"shared.{name}"]
            pieces = (ours if name.endswith("down") else ours.T).split([len(p) for p in parts])
            for part, piece in zip(parts, pieces, strict=True):
                part.data.copy_(piece)


def main() -> None:
    round_ = Round()
    plan = json.loads((round_.folder / "plan.json").read_text())
    measure(round_, plan, LoraTrainer(round_, plan))


if __name__ == "__main__":
    main()
