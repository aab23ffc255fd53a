"""Writes what transformers and PEFT compute with a SmolVLM, for its parity tests.

Without options the network is tiny and random: that output is the committed fixture.
With --pretrained it is the real SmolVLM-256M, and --image swaps the drawn picture for a photograph.
"""

import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from huggingface_hub import snapshot_download
from PIL import Image
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor, nn

import torch_vlm as vlm
from references import drawn_picture, read_arguments

SPECIAL = ["<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>"]
TEMPLATE = """<|im_start|>{% for turn in messages %}
{{ turn.role | title }}:{{ '' if turn.content[0].type == 'image' else ' ' }}
{%- for part in turn.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}
<end_of_utterance>
{% endfor %}
{% if add_generation_prompt %}Assistant:{% endif %}"""
# Each object's class, its name in a text, and its box as shares of the picture.
OBJECTS = [("person", "Casey"), ("dining table", "dining table"), ("person", "Jessie")]
SHARES = [[0, 0, 1, 1], [0.125, 0.125, 0.5, 0.875], [0.75, 0, 1, 1], [0.375, 0.25, 0.5625, 0.5]]
QUESTION = "Why is [0] looking at [2]?"
CHOICES = [
    ["[2] has said something funny.", "It's dark.", "[0] wants to leave the [1] in 10 minutes."],
    ["They are both smiling.", "[2] is standing by the [1], and [0] isn't.", "No"],
]
THINGS = ["people", "light", "room", "clothes", "background"]
ASKED = [
    "Describe the {}.",
    "What colour is the {}?",
    "Where is the {}?",
    "Why is the {} like this?",
]
HEADS = [[0, 1], [1, 0], [1, 3]]
RANK, TOWER_RANK, ALPHA, TEMPERATURE, BEAMS, TILES = 2, 3, 6, 8, 4, 3


def write_tiny(folder: Path) -> None:
    words = "User Assistant It is the a of red green blue yellow square circle star What Casey"
    learnt = ByteLevelBPETokenizer()
    learnt.train_from_iterator([words] * 2, 330, special_tokens=[*SPECIAL, vlm.IMAGE])
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=learnt._tokenizer)
    tokenizer.chat_template = TEMPLATE
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    text = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "rope_theta": 500}
    config = tf.Idefics3Config(
        # As in the 2.2B model, the patches leave a strip of the tile over.
        vision_config={**sizes, "num_attention_heads": 2, "image_size": 50, "patch_size": 8},
        text_config={**sizes, **text, "model_type": "llama", "vocab_size": len(tokenizer) + 3},
        image_token_id=tokenizer.convert_tokens_to_ids(vlm.IMAGE),
        pad_token_id=None,
    )
    network = tf.Idefics3ForConditionalGeneration(config)
    for parameter in network.parameters():
        parameter.data.add_(torch.randn_like(parameter) * 0.3)
    network.bfloat16().save_pretrained(folder, max_shard_size="30KB")
    edges = {"size": {"longest_edge": 200}, "max_image_size": {"longest_edge": 50}}
    tf.Idefics3ImageProcessorPil(**edges).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def spans(text: str) -> vlm.Spans:
    found: vlm.Spans = []
    for plain, tag in re.findall(r"([^\[]*)(?:\[(\d)\])?", text):
        found.append((plain, False, False, 0))
        if tag:
            kind, name = OBJECTS[int(tag)]
            found.append((name, False, kind == "person", int(tag) + 1))
    return found


class Reference:
    """Runs each candidate as a sequence of its own, through the model's own forward pass."""

    def __init__(self, folder: Path, picture: Image.Image) -> None:
        load = tf.AutoModelForImageTextToText.from_pretrained
        self.network: nn.Module = load(folder, dtype=torch.float32, attn_implementation="eager")
        self.tokenizer = tf.AutoTokenizer.from_pretrained(folder)
        processor = tf.AutoImageProcessor.from_pretrained(folder, backend="pil")
        tile = processor([[picture]], do_image_splitting=False, return_tensors="pt")
        self.pixels = tile.pixel_values
        with torch.no_grad():
            self.image = self.network.model.get_image_features(self.pixels).pooler_output[0]
        self.boxes = torch.tensor(SHARES)
        self.covered = vlm.coverage(self.boxes, len(self.image))
        self.end = self.tokenizer.convert_tokens_to_ids(SPECIAL[1])

    def ids(self, text: str) -> Tensor:
        return self.tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids

    def reply(self, texts: list[str], tags: str) -> tuple[Tensor, Tensor]:
        """The log-likelihood of each token of the last text, and its attention on the image."""
        written = [vlm.write(spans(text), tags, self.boxes) for text in texts]
        opening = vlm.prompt(self.tokenizer, [w[0] for w in written[:-1]], len(self.image))
        ids, start = self.ids(f"{opening} {written[-1][0]}{SPECIAL[1]}"), self.ids(opening).shape[1]
        pooled = self.covered / self.covered.sum(1, keepdim=True) @ self.image
        seen = [self.image] * (len(texts) > 1) + [pooled[objects] for _, objects in written]
        is_image = ids[0] == self.tokenizer.convert_tokens_to_ids(vlm.IMAGE)
        states = self.network.get_input_embeddings()(ids)
        states[0, is_image] = torch.cat(seen)
        output = self.network(inputs_embeds=states, output_attentions=True)
        found = output.logits[0, start - 1 : -1].log_softmax(1).gather(1, ids[0, start:, None])
        weights = torch.stack([output.attentions[layer][0, head] for layer, head in HEADS])
        attention = weights[:, start:-1, is_image].sum(1)[:, : len(self.image)]
        return found[~is_image[start:], 0], attention

    def candidates(self) -> list[list[str]]:
        turns = [[QUESTION], [QUESTION, CHOICES[0][0]]]
        return [[*turns[task], choice] for task in range(2) for choice in CHOICES[task]]

    def predict(self, texts: list[str]) -> tuple[Tensor, Tensor]:
        found, attention = self.reply(texts, "positions")
        score = (found.sum() - self.reply(texts[-1:], "positions")[0].sum()) / TEMPERATURE
        return score, vlm.on_objects(attention, self.covered)

    def letters(self, turns: list[str], choices: list[str]) -> tuple[Tensor, Tensor]:
        """Each choice's score and maps, from one whole prompt for each rotation of their list."""
        query, texts = (
            [vlm.write(spans(text), "positions", self.boxes)[0] for text in part]
            for part in (turns, choices)
        )
        query[0] = f"Question: {query[0]}"
        prompt = vlm.prompt(self.tokenizer, query, len(self.image))
        before, end, after = prompt.rpartition(SPECIAL[1])
        order = sorted(texts, key=lambda text: self.ids(f" {text}").tolist())
        scores, maps = dict.fromkeys(texts, 0.0), {}
        for _ in texts:
            listed = dict(zip("ABCD", order, strict=False))
            lines = "".join(f"\n{letter}. {text}" for letter, text in listed.items())
            ids = self.ids(
                f"{before}\nChoices:{lines}\nAnswer with the letter.{end}{after} Answer:"
            )
            output = self.network(ids, pixel_values=self.pixels, output_attentions=True)
            for letter, text in listed.items():
                scores[text] += output.logits[0, -1].log_softmax(0)[self.ids(f" {letter}")[0, -1]]
            start = self.ids(f"{before}\nChoices:\nA.").shape[1]
            rows = slice(start, start + self.ids(f" {order[0]}").shape[1])
            is_image = ids[0] == self.tokenizer.convert_tokens_to_ids(vlm.IMAGE)
            weights = torch.stack([output.attentions[layer][0, head] for layer, head in HEADS])
            maps[order[0]] = vlm.on_objects(weights[:, rows, is_image].sum(1), self.covered)
            order.append(order.pop(0))
        means = torch.tensor([scores[text] / len(texts) for text in texts])
        return means / (2 * TEMPERATURE), torch.stack([maps[text] for text in texts])

    def generate(self, question: str, most: int, beams: int = 1) -> str:
        ids = self.ids(vlm.prompt(self.tokenizer, [question], len(self.image)))
        options = {"do_sample": False, "max_new_tokens": most, "eos_token_id": self.end}
        written = self.network.generate(ids, pixel_values=self.pixels, num_beams=beams, **options)
        return str(self.tokenizer.decode(written[0, ids.shape[1] :], True)).strip()


def tile_coverage(boxes: Tensor, rows: int, columns: int, tokens: int) -> Tensor:
    """The share of each token that each box covers, for tiles of so many tokens."""
    size = torch.tensor([columns, rows] * 2)
    corners = [torch.tensor([x, y] * 2) for y in range(rows) for x in range(columns)]
    within = [boxes * size - corner for corner in corners]
    return torch.cat([vlm.coverage(own, tokens) for own in [*within, boxes]], 1)


def in_tiles(reference: Reference, folder: Path, picture: Image.Image) -> dict[str, Any]:
    """The answers' log-likelihoods and maps, on the processor's own tiles and prompt."""
    images = tf.AutoImageProcessor.from_pretrained(folder, backend="pil")
    processor = tf.Idefics3Processor(images, reference.tokenizer, len(reference.image))
    options = {"size": {"longest_edge": TILES * images.max_image_size["longest_edge"]}}
    grid = images([[picture]], return_row_col_info=True, **options)
    rows, columns = int(grid["rows"][0][0]), int(grid["cols"][0][0])
    covered = tile_coverage(reference.boxes, rows, columns, len(reference.image))
    question, *choices = (
        vlm.write(spans(text), "marks", reference.boxes)[0] for text in [QUESTION, *CHOICES[0]]
    )
    opening = reference.tokenizer.apply_chat_template(
        vlm.conversation([question]), add_generation_prompt=True, tokenize=False
    )
    prompt = processor([[picture]], [opening], return_tensors="pt", **options)
    start = prompt.input_ids.shape[1]
    seen = reference.network.model.get_image_features(prompt.pixel_values).pooler_output
    found, maps = [], []
    for choice in choices:
        ids = torch.cat([prompt.input_ids, reference.ids(f" {choice}{SPECIAL[1]}")], 1)
        is_image = ids[0] == reference.tokenizer.convert_tokens_to_ids(vlm.IMAGE)
        states = reference.network.get_input_embeddings()(ids)
        states[0, is_image] = torch.cat(list(seen))
        output = reference.network(inputs_embeds=states, output_attentions=True)
        found.append(
            output.logits[0, start - 1 : -1].log_softmax(1).gather(1, ids[0, start:, None])
        )
        weights = torch.stack([output.attentions[layer][0, head] for layer, head in HEADS])
        maps.append(vlm.on_objects(weights[:, start:-1, is_image].sum(1), covered))
    return {
        "grid": [rows, columns],
        "log_likelihoods": torch.cat(found).flatten().tolist(),
        "maps": torch.stack(maps).flatten().tolist(),
    }


def with_gradient(reference: Reference, out: Path) -> dict[str, Any]:
    reference.network = vlm.with_adapters(reference.network, RANK, ALPHA)
    vlm.disturb(reference.network)
    scores, maps = map(
        torch.stack, zip(*map(reference.predict, reference.candidates()), strict=True)
    )
    # Any function of both outputs will do.
    (scores.sin().sum() + maps.square().sum()).backward()
    vlm.save_trained(reference.network, out)
    return {"scores": scores.tolist(), "maps": maps.flatten().tolist()}


def with_tower(reference: Reference, folder: Path, picture: Image.Image, out: Path) -> None:
    """The answers with the tower trained too, on two tiles and with tags as numbers."""
    reference.network = vlm.with_adapters(reference.network, RANK, ALPHA, TOWER_RANK)
    vlm.disturb(reference.network)
    images = tf.AutoImageProcessor.from_pretrained(folder, backend="pil")
    processor = tf.Idefics3Processor(images, reference.tokenizer, len(reference.image))
    size = {"longest_edge": 2 * images.max_image_size["longest_edge"]}
    question = vlm.write(spans(QUESTION), "marks", reference.boxes)[0]
    opening = reference.tokenizer.apply_chat_template(
        vlm.conversation([question]), add_generation_prompt=True, tokenize=False
    )
    prompt = processor([[picture]], [opening], return_tensors="pt", size=size)
    start, found = prompt.input_ids.shape[1], []
    for choice in CHOICES[0]:
        reply = reference.ids(
            f" {vlm.write(spans(choice), 'marks', reference.boxes)[0]}{SPECIAL[1]}"
        )
        ids = torch.cat([prompt.input_ids, reply], 1)
        logits = reference.network(ids, pixel_values=prompt.pixel_values).logits[0, start - 1 : -1]
        own = logits.log_softmax(1).gather(1, reply.T)[:, 0]
        ((own.sum() - reference.reply([choice], "marks")[0].sum()) / TEMPERATURE).sin().backward()
        found += own.tolist()
    vlm.save_trained(reference.network, out)
    (out / "expected.json").write_text(json.dumps([TOWER_RANK, found]) + "\n")


def main() -> None:
    arguments = read_arguments(__doc__)
    out: Path = arguments.out / "smolvlm-reference"
    out.mkdir(parents=True, exist_ok=True)
    folder = arguments.out / "smolvlm"

    torch.manual_seed(0)
    if arguments.pretrained:
        files = ["*.json", "model.safetensors"]
        folder.unlink(missing_ok=True)
        folder.symlink_to(
            snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=files)
        )
    else:
        write_tiny(folder)
    picture = Image.open(arguments.image).convert("RGB") if arguments.image else drawn_picture()
    picture.save(arguments.out / "picture.png")
    reference = Reference(folder, picture)
    questions = [form.format(thing) for thing in THINGS for form in ASKED]
    questions, most = (questions, 48) if arguments.pretrained else (questions[:3], 12)
    with torch.no_grad():
        tasks = zip([[QUESTION], [QUESTION, CHOICES[0][0]]], CHOICES, strict=True)
        letters = [reference.letters(turns, choices) for turns, choices in tasks]
        expected = {
            "objects": [kind for kind, _ in OBJECTS],
            "boxes": (reference.boxes[1:] * torch.tensor(picture.size * 2)).tolist(),
            "question": QUESTION,
            "choices": CHOICES,
            "model": {"rank": RANK, "alpha": ALPHA, "temperature": TEMPERATURE, "maps": HEADS},
            "image": reference.image.flatten().tolist(),
            "log_likelihoods": [
                [
                    tags,
                    [reference.reply(texts, tags)[0].tolist() for texts in reference.candidates()],
                ]
                for tags in ["names", "positions", "tokens"]
            ],
            "most_tokens": most,
            "greedy": [[question, reference.generate(question, most)] for question in questions],
            "beams": [BEAMS, [[q, reference.generate(q, most, BEAMS)] for q in questions[:5]]],
            "letters": [[part.flatten().tolist() for part in task] for task in letters],
        }
        # An upright strip has fewer tiles, and more rows than columns.
        pictures = [picture, picture.crop((0, 0, picture.height // 3, picture.height))]
        tiled = [in_tiles(reference, folder, own) for own in pictures]
    (out / "tiles.json").write_text(json.dumps([TILES, tiled]) + "\n")
    expected |= with_gradient(reference, out)
    (out / "expected.json").write_text(json.dumps(expected) + "\n")
    with_tower(Reference(folder, picture), folder, picture, out / "tower")


if __name__ == "__main__":
    main()
