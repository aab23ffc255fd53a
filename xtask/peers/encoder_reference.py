"""Writes what transformers and torchvision compute, for vcr-models' encoder parity tests.

Without options the networks are tiny and random: that output is the committed fixture.
With --pretrained they are the real ones, and --image swaps the drawn picture for a photograph.
"""

import json
from collections import OrderedDict
from pathlib import Path

import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from tokenizers import BertWordPieceTokenizer, Tokenizer
from torch import nn
from torchvision.models import resnet50
from torchvision.models.resnet import Bottleneck
from torchvision.ops import roi_align
from torchvision.transforms.functional import normalize, to_tensor
from transformers import AutoTokenizer, BertConfig, BertModel

from references import drawn_picture, read_arguments

QUESTION: list[str | list[int]] = ["Why", "is", [0], "", "unpacking", [1], "?"]
ANSWERS: list[list[str | list[int]]] = [
    [[0], "is", "hungry", "."],
    ["The", "café's", "closed", "."],
    ["No"],
    [[1, 0], "is", "packing", "the", "unhungry", "bottles", "."],
]
OBJECTS = ["person", "bottle"]
SPOKEN = ["Casey", "bottle"]
TINY_TOKENS = "why is un ##pack ##ing pack hungry ##hungry casey bottle ##s the cafe ' s no . ?"
BOXES = [[100.5, 40.25, 420.0, 300.0], [600.0, 0.0, 768.0, 320.0], [30.0, 30.0, 36.0, 41.0]]


def spoken(sentence: list[str | list[int]]) -> list[str]:
    return [w for t in sentence for w in ([t] if isinstance(t, str) else [SPOKEN[i] for i in t])]


def word_features(bert: BertModel, tokenizer: Tokenizer) -> list[list[float]]:
    rows = []
    for answer in ANSWERS:
        sides = [spoken(QUESTION), spoken(answer)]
        encoding = tokenizer.encode(*sides, is_pretokenized=True)
        output = bert(
            torch.tensor([encoding.ids]),
            token_type_ids=torch.tensor([encoding.type_ids]),
            output_hidden_states=True,
        )
        states = output.hidden_states[-2][0]
        words = []
        for side, sentence in enumerate(sides):
            for index, word in enumerate(sentence):
                start, end = encoding.word_to_tokens(index if word else index + 1, side)
                words.append(states[start:end].mean(0))
        rows.append(torch.cat(words).tolist())
    return rows


def tiny_bert() -> tuple[BertModel, Tokenizer]:
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *TINY_TOKENS.split()]
    wordpiece = BertWordPieceTokenizer({token: index for index, token in enumerate(tokens)})
    config = BertConfig(
        vocab_size=len(tokens),
        hidden_size=16,
        num_hidden_layers=3,
        num_attention_heads=2,
        intermediate_size=24,
        max_position_embeddings=128,
    )
    bert = BertModel(config)
    for parameter in bert.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.3)
    return bert, Tokenizer.from_str(wordpiece.to_str())


def tiny_resnet() -> nn.Module:
    def stage(inputs: int, planes: int, stride: int) -> nn.Sequential:
        conv = nn.Conv2d(inputs, 4 * planes, 1, stride, bias=False)
        shortcut = nn.Sequential(conv, nn.BatchNorm2d(4 * planes))
        first = Bottleneck(inputs, planes, stride, shortcut)
        return nn.Sequential(first, Bottleneck(4 * planes, planes))

    parts = OrderedDict(
        conv1=nn.Conv2d(3, 4, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(4),
        relu=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1),
        layer1=stage(4, 2, 1),
        layer2=stage(8, 3, 2),
        layer3=stage(12, 4, 2),
        layer4=stage(16, 5, 2),
    )
    network = nn.Sequential(parts)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.uniform_(1.0, 2.0)
            module.bias.normal_(0.0, 0.2)
            module.running_mean.normal_(0.0, 0.2)
            module.running_var.uniform_(0.5, 1.5)
    return network


def region_features(network: nn.Module, picture: Image.Image) -> list[float]:
    for stage, stride in [(network.layer2, 2), (network.layer3, 2), (network.layer4, 1)]:
        stage[0].conv1.stride = stage[0].downsample[0].stride = (stride, stride)
        stage[0].conv2.stride = (1, 1)
    canvas = Image.new("RGB", (768, 384))
    canvas.paste(picture, (0, 32))
    x = normalize(to_tensor(canvas), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])[None]
    for name in ["conv1", "bn1", "relu", "maxpool", "layer1", "layer2", "layer3"]:
        x = getattr(network, name)(x)
    boxes = torch.tensor([[0.0, 0.0, 768.0, 320.0], *BOXES]) + torch.tensor([0, 32, 0, 32])
    cells = roi_align(x, [boxes], 7, spatial_scale=1 / 16, sampling_ratio=0, aligned=False)
    return list(network.layer4(cells).mean((2, 3)).flatten().tolist())


@torch.no_grad()
def main() -> None:
    arguments = read_arguments(__doc__)
    out: Path = arguments.out

    torch.manual_seed(0)
    if arguments.pretrained:
        name = "google-bert/bert-base-uncased"
        bert = BertModel.from_pretrained(name)
        tokenizer = AutoTokenizer.from_pretrained(name).backend_tokenizer
        resnet = resnet50()
        resnet.load_state_dict(timm.create_model("resnet50.a1_in1k", pretrained=True).state_dict())
    else:
        bert, tokenizer = tiny_bert()
        resnet = tiny_resnet()
    picture = drawn_picture()
    if arguments.image:
        picture = Image.open(arguments.image).convert("RGB").resize(picture.size)

    bert.save_pretrained(out / "bert")
    tokenizer.save(str(out / "bert" / "tokenizer.json"))
    (out / "resnet").mkdir(exist_ok=True)
    save_file(resnet.state_dict(), out / "resnet" / "model.safetensors")
    picture.save(out / "picture.png")
    record = {
        "annot_id": "val-0",
        "img_fn": "picture.png",
        "metadata_fn": "picture.json",
        "objects": OBJECTS,
        "question": QUESTION,
        "answer_choices": ANSWERS,
        "rationale_choices": ANSWERS,
    }
    (out / "val.jsonl").write_text(json.dumps(record) + "\n")
    expected = {
        "words": word_features(bert.eval(), tokenizer),
        "boxes": BOXES,
        "regions": region_features(resnet.eval(), picture),
    }
    (out / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
