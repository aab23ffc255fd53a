"""What SmolVLM's reference and its benchmark share: prompts, tags, maps and adapters."""

import re
from typing import Any

import peft
import torch
from torch import Tensor, nn

# Text, whether a space comes before it, whether it names a person, and its region.
Spans = list[tuple[str, bool, bool, int]]

IMAGE = "<image>"
PROJECTIONS = [
    ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    ["self_attn.o_proj"],
    ["mlp.gate_proj", "mlp.up_proj"],
    ["mlp.down_proj"],
]


def write(spans: Spans, tags: str, boxes: Tensor) -> tuple[str, list[int]]:
    """The text, with an image token for each pooled object, and those objects."""
    words, objects = [], []
    for text, is_spaced, is_person, region in spans:
        if region and tags == "positions":
            middle = (boxes[region, 0] + boxes[region, 2]) / 2
            side = "on the left" if middle < 0.4 else "on the right"
            place = "in the middle" if 0.4 <= middle < 0.6 else side
            text = f"the {'person' if is_person else text} {place}"
        if region and tags == "marks":
            text = f"{'person' if is_person else text} {region - 1}"
        if region and tags == "tokens":
            text += IMAGE
            objects.append(region)
        words.append(" " * is_spaced + text)
    written = "".join(words)
    return written[:1].upper() + written[1:], objects


def conversation(turns: list[str]) -> list[dict[str, Any]]:
    """Nothing, a question about the image, or that with its answer and the follow-up."""
    texts = [*turns, "How can you tell?"] if len(turns) == 2 else turns
    contents = [[{"type": "text", "text": text}] for text in texts]
    if contents:
        contents[0].insert(0, {"type": "image"})
    roles = ["user", "assistant", "user"]
    return [{"role": roles[at], "content": content} for at, content in enumerate(contents)]


def prompt(tokenizer: Any, turns: list[str], image_tokens: int) -> str:  # noqa: ANN401
    if not turns:
        # transformers refuses to render a conversation without a message.
        return "<|im_start|>Assistant:"
    text = tokenizer.apply_chat_template(
        conversation(turns), add_generation_prompt=True, tokenize=False
    )
    around = "<fake_token_around_image>"
    return str(text.replace(IMAGE, f"{around}<global-img>{IMAGE * image_tokens}{around}", 1))


def coverage(boxes: Tensor, tokens: int) -> Tensor:
    """The share of each image token that each box covers."""
    side = int(tokens**0.5)
    cells = torch.arange(side, device=boxes.device)
    starts, ends = boxes[:, :2, None] * side, boxes[:, 2:, None] * side
    across, down = (ends.minimum(cells + 1) - starts.maximum(cells)).clamp(min=0).unbind(1)
    return (down[:, :, None] * across[:, None]).flatten(1)


def on_objects(attention: Tensor, covered: Tensor) -> Tensor:
    weights = (attention @ covered.T).square() / covered.sum(1)
    return weights / weights.sum(-1, keepdim=True)


def with_adapters(model: nn.Module, rank: int, alpha: float) -> nn.Module:
    modules = r".*text_model.*_proj"
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=modules)
    return peft.get_peft_model(model, config)


def factors(model: nn.Module) -> dict[str, list[Tensor]]:
    """By the name of each of our parameters, those of PEFT that it joins."""
    found: dict[str, list[Tensor]] = {}
    pattern = r"layers\.(\d+)\.(.+)\.lora_([AB])\."
    parameters = {
        m.groups(): p for n, p in model.named_parameters() if (m := re.search(pattern, n))
    }
    for layer in {key[0] for key in parameters}:
        for number, names in enumerate(PROJECTIONS):
            for ours, theirs in [("down", "A"), ("up", "B")]:
                parts = [parameters[layer, name, theirs] for name in names]
                found[f"adapters.{layer}.{number}.{ours}"] = parts
    return found


def joined(name: str, parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if name.endswith("down") else torch.cat(parts).T.contiguous()
