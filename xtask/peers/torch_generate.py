"""PyTorch's side of `bench-train`'s row on writing: transformers' batched `generate`, with PEFT.

Prompts are grouped by length and padded on the left, the cache is on, and the image's tokens come
from the store. The adapters are merged into the weights, which is PEFT's fastest form.
"""

import json
import sys
from functools import partial
from typing import Any

import torch
import transformers as tf
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import torch_vlm as vlm
from torch_batches import Store
from torch_rounds import Round


class Writer:
    def __init__(self, round_: Round, plan: dict[str, Any]) -> None:
        folder, self.model = round_.settings["text"]["model"], round_.settings["model"]
        tf.logging.set_verbosity_error()
        tf.logging.disable_progress_bar()
        network = tf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        adapted: Any = vlm.with_adapters(network, self.model["rank"], self.model["alpha"])
        self.network = adapted.merge_and_unload().to(round_.device).eval()
        self.tokenizer = tf.AutoTokenizer.from_pretrained(folder)
        self.images, self.regions = (Store(round_.folder / name) for name in ["images", "regions"])
        self.device, self.tokens = round_.device, plan["tokens"]
        self.prompts = [self.embed(question) for question in plan["questions"]]
        self.texts = [""] * len(self.prompts)

    @torch.inference_mode()
    def embed(self, question: dict[str, Any]) -> Tensor:
        """The question with its first answer, and then the request for a reason."""
        image = self.images[question["image"]].float()
        boxes = self.regions[question["image"]][:, :4].float()
        asked, _, answer = question["spans"][0][0]
        turns = [vlm.write(spans, self.model["tags"], boxes) for spans in (asked, answer)]
        text = vlm.prompt(self.tokenizer, [text for text, _ in turns], len(image))
        ids = torch.tensor(self.tokenizer(text, add_special_tokens=False).input_ids)
        covered = vlm.coverage(boxes, len(image))
        pooled = covered / covered.sum(1, keepdim=True) @ image
        seen = torch.cat([image, *(pooled[objects] for _, objects in turns)])
        states = self.network.get_input_embeddings()(ids.to(self.device))
        states[ids == self.tokenizer.convert_tokens_to_ids(vlm.IMAGE)] = seen.to(self.device)
        return states

    @torch.inference_mode()
    def write(self, size: int) -> None:
        order = sorted(range(len(self.prompts)), key=lambda at: -len(self.prompts[at]))
        end = self.tokenizer.convert_tokens_to_ids("<end_of_utterance>")
        for first in range(0, len(order), size):
            batch = order[first : first + size]
            prompts = [self.prompts[at] for at in batch]
            ones = [prompt.new_ones(len(prompt), dtype=torch.long) for prompt in prompts]
            written = self.network.generate(
                inputs_embeds=pad_sequence(prompts, True, padding_side="left"),
                attention_mask=pad_sequence(ones, True, padding_side="left"),
                do_sample=False,
                max_new_tokens=self.tokens,
                eos_token_id=end,
                pad_token_id=end,
            )
            for at, ids in zip(batch, written, strict=True):
                self.texts[at] = self.tokenizer.decode(ids, skip_special_tokens=True).strip()


def main() -> None:
    round_ = Round()
    writer = Writer(round_, json.loads((round_.folder / "plan.json").read_text()))
    count, rates = len(writer.prompts), []
    for size in [count // 4, count // 2, count]:
        rates.append(count / round_.seconds(partial(writer.write, size)))
        print(f"PyTorch with batches of {size}: {rates[-1]:.3} per second", file=sys.stderr)
    round_.report(max(rates), texts=writer.texts)


if __name__ == "__main__":
    main()
