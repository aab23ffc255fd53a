"""What the language models' references and benchmarks share: prompts, tags, maps and adapters."""

import re
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

# Text, whether a space comes before it, whether it names a person, and its region.
Spans = list[tuple[str, bool, bool, int]]

IMAGE = "<image>"
QWEN_IMAGE = "<|image_pad|>"
# The layers that each of our adapters joins, in a decoder or in either tower.
PROJECTIONS = [
    ["q_proj", "k_proj", "v_proj", "qkv"],
    ["o_proj", "out_proj", "proj"],
    ["gate_proj", "up_proj", "fc1", "linear_fc1"],
    ["down_proj", "fc2", "linear_fc2"],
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


def qwen_prompt(tokenizer: Any, turns: list[str], image_tokens: int) -> str:  # noqa: ANN401
    if not turns:
        return "<|im_start|>assistant\n"
    text = tokenizer.apply_chat_template(
        conversation(turns), add_generation_prompt=True, tokenize=False
    )
    return str(text.replace(QWEN_IMAGE, QWEN_IMAGE * image_tokens, 1))


def coverage(boxes: Tensor, tokens: int, rows: int = 0) -> Tensor:
    """The share of each image token that each box covers. They lie in `rows`, or in a square."""
    rows = rows or int(tokens**0.5)

    def along(axis: int, side: int) -> Tensor:
        cells = torch.arange(side, device=boxes.device)
        starts, ends = boxes[:, axis, None] * side, boxes[:, axis + 2, None] * side
        return (ends.minimum(cells + 1) - starts.maximum(cells)).clamp(min=0)

    return (along(1, rows)[:, :, None] * along(0, tokens // rows)[:, None]).flatten(1)


def on_objects(attention: Tensor, covered: Tensor) -> Tensor:
    weights = (attention @ covered.T).square() / covered.sum(1)
    return weights / weights.sum(-1, keepdim=True)


def with_adapters(model: nn.Module, rank: int, alpha: float, tower_rank: int = 0) -> nn.Module:
    targets, more = r".*\.(text|language)_model\..*_proj", {}
    if tower_rank:
        tower = r"model\.vis\w+\.(encoder\.layers|blocks)\..*(proj|qkv|fc\d)"
        linear = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
        whole = [name for name in linear if "connector" in name or "merger" in name]
        targets += f"|{tower}"
        more = {"rank_pattern": {tower: tower_rank}, "modules_to_save": whole}
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets, **more)
    return peft.get_peft_model(model, config)


def factors(model: nn.Module) -> dict[str, list[Tensor]]:
    """By the name of each of our parameters, those of PEFT that it joins."""
    found: dict[str, list[Tensor]] = {}
    for number, layers in enumerate(PROJECTIONS):
        for layer in layers:
            for name, parameter in model.named_parameters():
                if match := re.search(rf"\.(\d+)\.\w+\.{layer}\.lora_([AB])\.", name):
                    owner = "tower." if "model.vis" in name else ""
                    factor = "down" if match[2] == "A" else "up"
                    ours = f"{owner}adapters.{match[1]}.{number}.{factor}"
                    found.setdefault(ours, []).append(parameter)
    for name, parameter in model.named_parameters():
        if match := re.search(r"(?:\.(\d+))?\.[a-z_]+(\d?)\.modules_to_save\.default\.(\w+)", name):
            connector, place = int(match[1] or -1) + 1, int(match[2] or 1) - 1
            found[f"tower.connectors.{connector}.{place}.{match[3]}"] = [parameter]
    return found


def is_transposed(name: str) -> bool:
    """Whether our parameter of that name lies otherwise than PEFT's."""
    return name.endswith(("up", "weight"))


def joined(name: str, parts: list[Tensor]) -> Tensor:
    return torch.cat(parts).T.contiguous() if is_transposed(name) else torch.cat(parts)


def disturb(model: nn.Module) -> None:
    """Gives the adapters an effect, since they start without any."""
    found = factors(model)
    for name, parts in sorted(found.items()):
        for part in parts if name.endswith("up") else []:
            part.data.normal_(std=0.5 / part.shape[0] ** 0.5 / len(found) ** 0.5)


def save_trained(model: nn.Module, out: Path) -> None:
    """Writes what is trained and its gradients, by our names, and the former as PEFT does."""
    out.mkdir(exist_ok=True)
    for file, read in [("adapters", lambda p: p.data), ("gradients", lambda p: p.grad)]:
        tensors = {n: joined(n, list(map(read, parts))) for n, parts in factors(model).items()}
        save_file(tensors, out / f"{file}.safetensors")
    model.save_pretrained(out / "peft")
    for name in ["README.md", "adapter_config.json"]:
        (out / "peft" / name).unlink()
