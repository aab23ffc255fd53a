"""PyTorch's side of `bench-train`'s rows on language models: transformers with PEFT.

In the usual way, each candidate is a padded row with its own copy of the prompt and of any pixels,
and the model returns all logits. With `shares_prefix`, a task's choices follow one prompt behind a
mask, a tower sees each picture once for both tasks, and only the scored tokens get logits. Either
way, a frozen tower's tokens come from the store.
"""

import json
from dataclasses import dataclass
from typing import Any

import torch
import transformers as tf
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import torch_vlm as vlm
from torch_batches import Batches, Store
from torch_rounds import Round
from torch_train import Trainer, measure


@dataclass
class Row:
    question: int
    ids: Tensor
    # `[tokens, 3]`: in time, down and across.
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
        tf.logging.set_verbosity_error()
        tf.logging.disable_progress_bar()
        tf.AttentionInterface.register("keeping", self.attend)
        network = tf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.is_qwen = network.config.model_type == "qwen3_vl"
        self.whole, self.head = network.model, network.lm_head
        self.decoder = self.whole.language_model if self.is_qwen else self.whole.text_model
        self.decoder.config._attn_implementation = "keeping"
        if round_.settings["train"]["gradient_checkpointing"] == "always":
            network.train().gradient_checkpointing_enable({"use_reentrant": False})
        self.tokens, self.grid_rows = 64, 8
        if self.model["tower_rank"]:
            self.processor, self.files = (
                tf.AutoImageProcessor.from_pretrained(folder),
                plan["files"],
            )
        else:
            delattr(self.whole, "visual" if self.is_qwen else "vision_model")
            self.images = Store(round_.folder / ("grids" if self.is_qwen else "images"))
        if self.is_qwen:
            self.tokens, self.grid_rows = len(self.images[0]) - 1, int(self.images[0][0, 0])
        rank, alpha, tower_rank = (self.model[key] for key in ["rank", "alpha", "tower_rank"])
        adapted = vlm.with_adapters(network, rank, alpha, tower_rank)
        super().__init__(round_, Batches(round_.folder, plan, round_.device), adapted)
        self.give_the_tower_its_rate()
        self.shares_prefix, self.questions = plan["shares_prefix"], plan["questions"]
        self.tokenizer = tf.PreTrainedTokenizerFast.from_pretrained(folder)
        special = (
            f"{vlm.QWEN_IMAGE}<|im_end|>" if self.is_qwen else f"{vlm.IMAGE}<end_of_utterance>"
        )
        self.image_id, self.end = self.ids(special)
        self.rows = [
            [self.lay_out(q, task) for task in range(2)] for q in range(len(self.questions))
        ]
        self.kept: list[Tensor] = []
        # Of the last task's choices, `[questions, 4]`.
        self.writing_losses = torch.zeros(0)

    def give_the_tower_its_rate(self) -> None:
        named = vlm.factors(self.networks).items()
        tower = {part for name, parts in named if name.startswith("tower.") for part in parts}
        rate = self.settings["optimizer"]["tower_learning_rate"]
        for group in list(self.optimizer.param_groups):
            own = [part for part in group["params"] if part in tower]
            group["params"] = [part for part in group["params"] if part not in tower]
            if own:
                self.optimizer.add_param_group(group | {"params": own, "lr": rate})

    def ids(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False).input_ids)

    def boxes(self, question: int) -> Tensor:
        return self.batches.regions[self.questions[question]["image"]][:, :4].float()

    def positions(self, prompt: list[int]) -> list[list[int]]:
        if not self.is_qwen or self.image_id not in prompt:
            return [[at] * 3 for at in range(len(prompt))]
        first, rows, columns = (
            prompt.index(self.image_id),
            self.grid_rows,
            self.tokens // self.grid_rows,
        )
        image = [[first, first + y, first + x] for y in range(rows) for x in range(columns)]
        after = [
            [first + max(rows, columns) + at] * 3 for at in range(len(prompt) - first - self.tokens)
        ]
        return self.positions(prompt[:first]) + image + after

    def lay_out(self, question: int, task: int) -> list[list[Row]]:
        """The rows with the image and the query, and those without."""
        tokens, boxes = self.tokens, self.boxes(question)
        prompt = vlm.qwen_prompt if self.is_qwen else vlm.prompt
        candidates = [
            [vlm.write(spans, self.model["tags"], boxes) for spans in candidate if spans]
            for candidate in self.questions[question]["spans"][task]
        ]

        def row(turns: list[tuple[str, list[int]]], replies: list[tuple[str, list[int]]]) -> Row:
            ids = self.ids(prompt(self.tokenizer, [text for text, _ in turns], tokens))
            start, positions, parts = len(ids), self.positions(ids), [0] * len(ids)
            last, scored = positions[-1][0], []
            for number, (text, _) in enumerate(replies):
                own = self.ids(text if self.is_qwen else f" {text}")
                before = [start - 1, *range(len(ids), len(ids) + len(own))]
                pairs = zip(before, [*own, self.end], strict=True)
                scored += [(at, id_, number) for at, id_ in pairs if id_ != self.image_id]
                ids, parts = ids + own, parts + [number + 1] * len(own)
                positions += [[last + 1 + step] * 3 for step in range(len(own))]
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

    def run(self, rows: list[Row], tables: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Each reply's log-likelihood, and the rows' parts. Each row has a table."""
        ids = pad_sequence([row.ids for row in rows], True)
        parts = pad_sequence([row.parts for row in rows], True, -1)
        states = self.decoder.embed_tokens(ids)
        seen = torch.cat([table[row.seen] for row, table in zip(rows, tables, strict=True)])
        is_image, (first, *injected) = ids == self.image_id, seen.split(states.shape[2], 1)
        states = states.index_put((is_image,), first.to(states.dtype))
        positions = pad_sequence([row.positions for row in rows], True).movedim(2, 0)
        deepstack = {"visual_pos_masks": is_image, "deepstack_visual_embeds": injected}
        self.kept.clear()
        states = self.decoder(
            inputs_embeds=states,
            attention_mask=((parts[:, None] == 0) | (parts[:, None] == parts[..., None])).tril()[
                :, None
            ],
            position_ids=positions if self.is_qwen else positions[0],
            use_cache=False,
            **(deepstack if self.is_qwen else {}),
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

    def inputs(self, question: int) -> Tensor:
        """Its picture's pixels, or a frozen tower's tokens."""
        image = self.questions[question]["image"]
        if not self.model["tower_rank"]:
            return self.images[image][-self.tokens :].to(self.device).float()
        picture = Image.open(self.files[image])
        tile = self.processor([[picture]], do_image_splitting=False, return_tensors="pt")
        return tile.pixel_values[0].to(self.device)

    def tables(self, inputs: Tensor, covered: list[Tensor], copies: int) -> list[Tensor]:
        """For each of a question's copies, the image's tokens and then its pooled objects."""
        if self.model["tower_rank"]:
            inputs = torch.stack(list(self.whole.get_image_features(inputs).pooler_output)).float()
        shares = [own / own.sum(1, keepdim=True) for own in covered for _ in range(copies)]
        pairs = zip(inputs, shares, strict=True)
        return [torch.cat([image, (own @ image).float()]) for image, own in pairs]

    def forward(self, asked: list[int]) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        inputs, tokens = torch.stack([self.inputs(q) for q in asked]), self.tokens
        covered = [
            vlm.coverage(self.boxes(q).to(self.device), tokens, self.grid_rows) for q in asked
        ]
        is_copied = self.model["tower_rank"] and not self.shares_prefix
        tables = [] if is_copied else self.tables(inputs, covered, 1)
        outputs = []
        for task in range(2):
            seeing, blind = (
                [row for q in asked for row in self.rows[q][task][kind]] for kind in range(2)
            )
            if is_copied:
                tables = self.tables(inputs.repeat_interleave(4, 0), covered, 4)
            each = len(seeing) // len(tables)
            of_rows = [table for table in tables for _ in range(each)]
            found, parts = self.run(seeing, of_rows)
            first = int((seeing[0].ids == self.image_id).int().argmax())
            weights = torch.stack(self.kept, 1)[..., first : first + tokens]
            replies = functional.one_hot(parts.clamp(min=0))[..., 1:].float()
            attention = torch.einsum("rqc,rhqt->rcht", replies, weights).reshape(
                len(asked), 4, -1, tokens
            )
            maps = [
                vlm.on_objects(*pair).movedim(2, 0) for pair in zip(attention, covered, strict=True)
            ]
            scores = (found - self.run(blind, of_rows)[0]).view(-1, 4) / self.model["temperature"]
            lengths = torch.cat([row.scored[:, 2].bincount() for row in seeing])
            self.writing_losses = (-found / lengths).view(-1, 4)
            outputs.append((scores, pad_sequence(maps, True).movedim(1, 3)))
        return outputs, self.batches.mask(torch.tensor([len(own) for own in covered]))

    def loss(self, asked: list[int]) -> Tensor:
        loss, labels = super().loss(asked), self.batches.labels(asked)[1]
        writing = self.writing_losses.gather(1, labels[:, None]).mean()
        return loss + self.settings["train"]["writing_weight"] * writing

    def load(self, weights: dict[str, Tensor]) -> None:
        for name, parts in vlm.factors(self.networks).items():
            ours = weights[f"shared.{name}"]
            pieces = (ours.T if vlm.is_transposed(name) else ours).split([len(p) for p in parts])
            for part, piece in zip(parts, pieces, strict=True):
                part.data.copy_(piece)


def main() -> None:
    round_ = Round()
    plan = json.loads((round_.folder / "plan.json").read_text())
    measure(round_, plan, LoraTrainer(round_, plan))


if __name__ == "__main__":
    main()
