"""Writes what transformers computes, for the parity tests of SigLIP, ViT, DINOv2 and DETR.

Without options the networks are tiny and random: that output is the committed fixture.
With --pretrained they are the real ones, and --image swaps the drawn picture for a photograph.
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from huggingface_hub import snapshot_download
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import Tensor

from references import drawn_picture, read_arguments
from torch_siglip import coverage, pool_regions

PRETRAINED = {
    "siglip": "google/siglip-base-patch16-224",
    "vit": "google/vit-base-patch16-224",
    "dinov2": "facebook/dinov2-small",
    "detr": "facebook/detr-resnet-50",
}
SENTENCES = ["Person is hungry .", "the red square , of course", "why " * 80]
WORDS = "person is the a it of what why red green blue yellow square circle triangle left right ?"
SHARES = [[0.13, 0.12, 0.55, 0.94], [0.78, 0.0, 1.0, 1.0], [0.04, 0.09, 0.05, 0.13]]


def write_tiny(out: Path) -> None:
    tower = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    wide = {**tower, "intermediate_size": 24}
    vision = {**wide, "image_size": 32, "patch_size": 8}
    tokens = ["<unk>", "</s>", *WORDS.split()]
    ends = {"pad_token_id": 1, "bos_token_id": None, "eos_token_id": 1}
    text = {**wide, **ends, "vocab_size": len(tokens), "max_position_embeddings": 12}
    resnet = tf.ResNetConfig(
        embedding_size=4, hidden_sizes=[8, 12, 16, 20], depths=[1] * 4, out_features=["stage4"]
    )
    stacks = {"layers": 2, "ffn_dim": 24, "attention_heads": 2}
    sides = {f"{side}_{key}": n for side in ["encoder", "decoder"] for key, n in stacks.items()}
    detr = tf.DetrConfig(
        backbone_config=resnet,
        d_model=16,
        num_queries=5,
        id2label={0: "person", 1: "dog", 2: "cup"},
        **sides,
    )
    square = {"height": 32, "width": 32}
    networks = {
        "siglip": (
            tf.SiglipModel(tf.SiglipConfig(text_config=text, vision_config=vision)),
            tf.SiglipImageProcessorPil(size=square),
        ),
        "vit": (tf.ViTModel(tf.ViTConfig(**vision)), tf.ViTImageProcessorPil(size=square)),
        "dinov2": (
            tf.Dinov2Model(tf.Dinov2Config(**tower, mlp_ratio=2, image_size=56, patch_size=8)),
            tf.BitImageProcessorPil(crop_size=square),
        ),
        "detr": (
            tf.DetrForObjectDetection(detr),
            tf.DetrImageProcessorPil(size={"shortest_edge": 96, "longest_edge": 200}),
        ),
    }
    for name, (network, processor) in networks.items():
        for key, parameter in network.named_parameters():
            # DETR's queries differ only in where they look, which needs sharp attention to show.
            is_sharp = name == "detr" and any(part in key for part in ["query", "_proj.weight"])
            parameter.add_(torch.randn_like(parameter) * (0.5 if is_sharp else 0.15))
        network.save_pretrained(out / name)
        processor.save_pretrained(out / name)
    tokenizer = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(tokens)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 1)]
    )
    wrapped = tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="</s>")
    wrapped.save_pretrained(out / "siglip")


def region_features(folder: Path, picture: Image.Image, boxes: Tensor) -> list[float]:
    network = tf.AutoModel.from_pretrained(folder)
    processor = tf.AutoImageProcessor.from_pretrained(folder, backend="pil")
    options = {}
    if network.config.model_type == "dinov2":
        # A centre crop would cut boxes off, so it gets the squeezed image too.
        options = {"size": dict(processor.crop_size), "do_center_crop": False}
    pixels = processor(picture, return_tensors="pt", **options).pixel_values
    if network.config.model_type == "siglip":
        output = network.vision_model(pixels)
        rows = pool_regions(network.vision_model.head, output.last_hidden_state[0], boxes)
        torch.testing.assert_close(rows[:1], output.pooler_output, atol=1e-4, rtol=1e-4)
        return list(rows.flatten().tolist())
    states = network(pixels).last_hidden_state[0]
    covered = coverage(boxes[1:], len(states) - 1)
    means = covered / covered.sum(1, keepdim=True) @ states[1:]
    return list(torch.cat([states[:1], means]).flatten().tolist())


def sentence_features(folder: Path) -> list[float]:
    tower = tf.AutoModel.from_pretrained(folder).text_model
    ids = tf.AutoTokenizer.from_pretrained(folder)(
        [sentence.lower() for sentence in SENTENCES],
        padding="max_length",
        truncation=True,
        max_length=tower.config.max_position_embeddings,
        return_tensors="pt",
    ).input_ids
    return list(tower(ids).pooler_output.flatten().tolist())


def detections(folder: Path, picture: Image.Image, threshold: float) -> list[dict[str, Any]]:
    network = tf.DetrForObjectDetection.from_pretrained(folder)
    processor = tf.AutoImageProcessor.from_pretrained(folder, backend="pil")
    output = network(**processor(picture, return_tensors="pt"))
    [found] = processor.post_process_object_detection(output, threshold, [picture.size[::-1]])
    boxes = found["boxes"].clamp(min=0).minimum(torch.tensor(picture.size * 2))
    return [
        {
            "name": network.config.id2label[found["labels"][index].item()],
            "score": found["scores"][index].item(),
            "corners": boxes[index].tolist(),
        }
        for index in found["scores"].argsort(descending=True)
    ]


@torch.no_grad()
def main() -> None:
    arguments = read_arguments(__doc__)
    out: Path = arguments.out
    out.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    if arguments.pretrained:
        for name, model in PRETRAINED.items():
            files = ["*.json", "model.safetensors", "spiece.model"]
            (out / name).unlink(missing_ok=True)
            (out / name).symlink_to(snapshot_download(model, allow_patterns=files))
    else:
        write_tiny(out)
    picture = Image.open(arguments.image).convert("RGB") if arguments.image else drawn_picture()
    picture.save(out / "picture.png")
    boxes = torch.tensor([[0.0, 0.0, 1.0, 1.0], *SHARES])
    threshold = 0.7 if arguments.pretrained else 0.0
    encoders = ["siglip", "vit", "dinov2"]
    expected = {
        "boxes": (boxes[1:] * torch.tensor(picture.size * 2)).tolist(),
        "regions": {name: region_features(out / name, picture, boxes) for name in encoders},
        "sentences": SENTENCES,
        "vectors": sentence_features(out / "siglip"),
        "threshold": threshold,
        "detections": detections(out / "detr", picture, threshold),
    }
    (out / "transformers.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
