"""Writes a Qwen3-VL with random weights, and what transformers and PEFT compute with it.

Without options it is tiny: that output is the committed fixture. The tests named `qwen` read any
other from the folder in ENCODER_REFERENCE.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from torch import Tensor, nn

import torch_vlm as vlm
from references import drawn_picture
from smolvlm_reference import CHOICES, OBJECTS, QUESTION, SHARES, spans

END = "<|im_end|>"
SPECIAL = [
    "<|im_start|>",
    END,
    "<|vision_start|>",
    "<|vision_end|>",
    vlm.QWEN_IMAGE,
    "<|video_pad|>",
]
# Like Qwen's own, it looks at the first message before it knows of any.
TEMPLATE = """{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}
{% for turn in messages %}
<|im_start|>{{ turn.role }}
{% for part in turn.content %}
{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' -}}
{% endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}"""
HEADS = [[0, 1], [1, 0], [2, 3]]
RANK, TOWER_RANK, ALPHA, TEMPERATURE = 2, 3, 6, 8


def tiny_tokenizer() -> tf.PreTrainedTokenizerBase:
    """As in Qwen's, a full stop joins the end of its line, and `<think>` is not special."""
    learnt = Tokenizer(models.BPE())
    learnt.normalizer, learnt.decoder = normalizers.NFC(), decoders.ByteLevel()
    words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s+"), "isolated")
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    learnt.pre_tokenizer = pre_tokenizers.Sequence([words, in_bytes])
    text = "user assistant It is the a red green blue square star.\nWhat person:\n A B C D E F G H"
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, show_progress=False)
    learnt.train_from_iterator([text] * 2, trainer)
    learnt.add_special_tokens(SPECIAL)
    learnt.add_tokens(["<think>", "</think>"])
    return tf.PreTrainedTokenizerFast(tokenizer_object=learnt, chat_template=TEMPLATE)


def write_model(
    folder: Path, tokenizer: tf.PreTrainedTokenizerBase, is_full: bool, is_tied: bool
) -> None:
    names = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    names += ["num_key_value_heads", "head_dim", "vocab_size"]
    sizes = (
        [2048, 6144, 28, 16, 8, 128, 151_936]
        if is_full
        else [16, 24, 3, 4, 2, 16, len(tokenizer) + 3]
    )
    rope = {
        "rope_type": "default",
        "rope_theta": 5e6 if is_full else 50,
        "mrope_interleaved": True,
        "mrope_section": [24, 20, 20] if is_full else [4, 2, 2],
    }
    text = dict(zip(names, sizes, strict=True)) | {"rope_parameters": rope}
    names = ["hidden_size", "intermediate_size", "depth", "num_heads", "num_position_embeddings"]
    vision = dict(
        zip(names, [1024, 4096, 24, 16, 2304] if is_full else [16, 24, 3, 2, 25], strict=True)
    )
    inner = {
        "out_hidden_size": sizes[0],
        "deepstack_visual_indexes": [5, 11, 17] if is_full else [0, 1],
    }
    tokens = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
    ids = dict(zip(tokens, tokenizer.convert_tokens_to_ids(SPECIAL[2:]), strict=True))
    config = tf.Qwen3VLConfig(
        text_config=text, vision_config=vision | inner, tie_word_embeddings=is_tied, **ids
    )
    network = tf.Qwen3VLForConditionalGeneration(config)
    for parameter in network.parameters():
        if parameter.dim() == 1 or not is_full:
            parameter.data.add_(torch.randn_like(parameter) * (0.1 if is_full else 0.3))
    network.bfloat16().save_pretrained(folder, max_shard_size="2GB")

    size = {"shortest_edge": 65_536 if is_full else 4096, "longest_edge": 16_777_216}
    halves = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    images = tf.Qwen2VLImageProcessorPil(size=size, patch_size=16, **halves)
    videos = tf.Qwen3VLVideoProcessor()
    tf.Qwen3VLProcessor(images, tokenizer, videos, tokenizer.chat_template).save_pretrained(folder)


def pictures(scale: int) -> list[Image.Image]:
    """One that must shrink, an upright one that must grow, and one whose height lies halfway."""
    more = torch.randint(30, [5]).tolist()
    sizes = [(330 + more[0], 130 + more[1]), (17 + more[2] // 4, 50 + more[3]), (100 + more[4], 80)]
    return [
        drawn_picture().resize((scale * x, scale * y), Image.Resampling.NEAREST) for x, y in sizes
    ]


def written(text: str) -> str:
    return vlm.write(spans(text), "marks", torch.tensor(SHARES))[0]


class Reference:
    """Runs each candidate as a sequence of its own, through the processor and the whole model."""

    def __init__(self, folder: Path, max_pixels: int) -> None:
        load = tf.AutoModelForImageTextToText.from_pretrained
        self.network: nn.Module = load(folder, dtype=torch.float32, attn_implementation="eager")
        self.tokenizer = tf.PreTrainedTokenizerFast.from_pretrained(folder)
        self.images = tf.AutoImageProcessor.from_pretrained(folder, backend="pil")
        self.images.size["longest_edge"] = max_pixels
        self.processor = tf.Qwen3VLProcessor(
            self.images, self.tokenizer, tf.Qwen3VLVideoProcessor()
        )

    def encode(self, picture: Image.Image | None, text: str) -> tf.BatchFeature:
        return self.processor(images=picture, text=[text], return_tensors="pt")

    def read(self, picture: Image.Image | None, before: str, text: str) -> dict[str, Tensor]:
        """The ids, the logits before each token of `text` and after its last, and its maps."""
        inputs, start = (
            self.encode(picture, before + text),
            self.encode(picture, before).input_ids.shape[1],
        )
        output, ids = self.network(**inputs, output_attentions=True), inputs.input_ids[0]
        found = {"ids": ids, "logits": output.logits[0, start - 1 :]}
        if picture:
            is_image = ids == self.tokenizer.convert_tokens_to_ids(vlm.QWEN_IMAGE)
            rows = int(inputs.image_grid_thw[0, 1]) // 2
            covered = vlm.coverage(torch.tensor(SHARES), int(is_image.sum()), rows)
            weights = torch.stack([output.attentions[layer][0, head] for layer, head in HEADS])
            found["maps"] = vlm.on_objects(weights[:, start:, is_image].sum(1), covered)
        end = torch.tensor([self.tokenizer.convert_tokens_to_ids(END)])
        targets = torch.cat([ids[start:], end])[:, None]
        return found | {"log_likelihoods": found["logits"].log_softmax(1).gather(1, targets)[:, 0]}

    def reply(
        self, picture: Image.Image | None, turns: list[str], choice: str
    ) -> dict[str, Tensor]:
        prompt = vlm.qwen_prompt(self.tokenizer, list(map(written, turns)), 1)
        return self.read(picture, prompt, written(choice))

    def letters(self, picture: Image.Image, choices: list[str]) -> Tensor:
        """Each answer's score, from one whole prompt for each rotation of their list."""
        texts = list(map(written, choices))
        order = sorted(texts, key=lambda text: self.tokenizer(f" {text}").input_ids)
        scores = dict.fromkeys(texts, 0.0)
        for _ in texts:
            listed = dict(zip("ABCD", order, strict=False))
            lines = "".join(f"\n{letter}. {text}" for letter, text in listed.items())
            asked = f"Question: {written(QUESTION)}\nChoices:{lines}\nAnswer with the letter."
            logits = self.read(picture, vlm.qwen_prompt(self.tokenizer, [asked], 1), "Answer:")[
                "logits"
            ]
            for letter, text in listed.items():
                scores[text] += logits[-1].log_softmax(0)[
                    self.tokenizer(f" {letter}").input_ids[-1]
                ]
            order.append(order.pop(0))
        return torch.tensor([scores[text] / len(texts) for text in texts]) / (2 * TEMPERATURE)

    def greedy(self, picture: Image.Image, most: int) -> str:
        inputs = self.encode(picture, vlm.qwen_prompt(self.tokenizer, [written(QUESTION)], 1))
        end = self.tokenizer.convert_tokens_to_ids(END)
        ids = self.network.generate(
            **inputs, do_sample=False, max_new_tokens=most, eos_token_id=end
        )
        # What is not special to Qwen's tokeniser, such as `<think>`, is left out too.
        kept = [
            at
            for at in ids[0, inputs.input_ids.shape[1] :].tolist()
            if at not in self.tokenizer.added_tokens_decoder
        ]
        return str(self.tokenizer.decode(kept)).strip()

    def seen(self, picture: Image.Image) -> tuple[dict[str, Any], Tensor]:
        """The grid of tokens, a weighted sum of each patch's bytes, and the tower's features."""
        inputs = self.images([picture], return_tensors="pt")
        frame = inputs.pixel_values.view(len(inputs.pixel_values), 3, 2, -1)[:, :, 0].flatten(1)
        sums = ((frame * 0.5 + 0.5) * 255).round().long() @ (1 + torch.arange(frame.shape[1]) % 251)
        output = self.network.model.visual(inputs.pixel_values, inputs.image_grid_thw)
        features = torch.cat([output.pooler_output, *output.deepstack_features], 1)
        return {
            "grid": (inputs.image_grid_thw[0, 1:] // 2).tolist(),
            "patches": sums.tolist(),
        }, features


def with_gradient(reference: Reference, shown: list[Image.Image], out: Path) -> Tensor:
    """The answers' scores with adapters on the decoder and the tower."""
    reference.network = vlm.with_adapters(reference.network, RANK, ALPHA, TOWER_RANK)
    vlm.disturb(reference.network)
    scores = []
    for picture in shown:
        for choice in CHOICES[0]:
            asked, blank = (
                reference.reply(picture, [QUESTION], choice),
                reference.reply(None, [], choice),
            )
            scores.append((asked["log_likelihoods"] - blank["log_likelihoods"]).sum() / TEMPERATURE)
            # Any function of both outputs will do.
            (scores[-1].sin() + asked["maps"].square().sum()).backward()
    vlm.save_trained(reference.network, out)
    return torch.stack(scores).detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="an even one ties the head")
    parser.add_argument("--full", action="store_true", help="the 2B model's sizes; no gradients")
    parser.add_argument("--tokenizer", help="the name or folder of a Qwen3-VL, for its own")
    arguments = parser.parse_args()
    folder, out, is_full = arguments.out / "qwen", arguments.out / "qwen-reference", arguments.full
    out.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(arguments.seed)
    name = arguments.tokenizer
    tokenizer = tf.AutoTokenizer.from_pretrained(name) if name else tiny_tokenizer()
    write_model(folder, tokenizer, is_full, arguments.seed % 2 == 0)
    max_pixels, most_tokens, logit_step = (512 * 512, 4, 1) if is_full else (20 * 1024, 12, 8)
    reference, shown = Reference(folder, max_pixels), pictures(4 if is_full else 1)
    choices = [own[:1] for own in CHOICES] if is_full else CHOICES
    cases, values = [], {}
    with torch.no_grad():
        for number, picture in enumerate(shown):
            picture.save(out / f"{number}.png")
            case, values[f"{number}.features"] = reference.seen(picture)
            tasks = zip([[QUESTION], [QUESTION, choices[0][0]]], choices, strict=True)
            replies = [reference.reply(picture, turns, one) for turns, own in tasks for one in own]
            for key in ["maps", "log_likelihoods"]:
                values[f"{number}.{key}"] = torch.cat([reply[key] for reply in replies])
            logits = torch.cat([reply["logits"] for reply in replies])
            values[f"{number}.logits"] = logits[:, ::logit_step].contiguous()
            if not is_full:
                values[f"{number}.letters"] = reference.letters(picture, choices[0])
            ids = [reply["ids"].tolist() for reply in replies]
            cases.append(case | {"ids": ids, "greedy": reference.greedy(picture, most_tokens)})
    if not is_full:
        values["trained_scores"] = with_gradient(reference, shown, out / "trained")
    save_file(values, out / "values.safetensors")
    model = {"rank": RANK, "tower_rank": TOWER_RANK, "alpha": ALPHA, "temperature": TEMPERATURE}
    expected = {
        "objects": [kind for kind, _ in OBJECTS],
        "shares": SHARES[1:],
        "question": QUESTION,
        "choices": choices,
        "model": model | {"maps": HEADS, "max_pixels": max_pixels},
        "image_token": tokenizer.convert_tokens_to_ids(vlm.QWEN_IMAGE),
        "most_tokens": most_tokens,
        "logit_step": logit_step,
        "cases": cases,
    }
    (out / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
