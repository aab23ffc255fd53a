"""PyTorch's side of `cargo xtask bench-train`: from the dataset's files to stored features."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.nn.utils.rnn import pad_sequence
from torchvision.models import resnet50
from torchvision.ops import roi_align
from torchvision.transforms.functional import normalize, to_tensor
from transformers import BertConfig, BertModel, SiglipModel, logging

from torch_rounds import Round
from torch_siglip import pool_regions

Record = dict[str, Any]
Encode = Callable[[Path, list[Record]], list[Tensor]]

SEQUENCES_PER_PASS = 64
IMAGES_PER_PASS = {"cpu": 1, "cuda": 16}
SENTENCES_PER_PASS = {"cpu": 16, "cuda": 256}
CANVAS = (768, 384)


def candidates(record: Record) -> list[tuple[list[str], list[str]]]:
    def words(sentence: list[str | list[int]]) -> list[str]:
        return [token if isinstance(token, str) else "Casey" for token in sentence]

    question, answers = words(record["question"]), list(map(words, record["answer_choices"]))
    query = question + answers[record["answer_label"]]
    rationales = [(query, words(rationale)) for rationale in record["rationale_choices"]]
    return [(question, answer) for answer in answers] + rationales


def word_encoder(round_: Round) -> Encode:
    folder = round_.folder / "encoder"
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    config = BertConfig.from_pretrained(folder)
    config.num_hidden_layers -= 1
    bert = BertModel.from_pretrained(
        folder, config=config, add_pooling_layer=False, attn_implementation="sdpa"
    ).to(round_.device)

    def pad(rows: list[list[int]]) -> Tensor:
        return pad_sequence(list(map(torch.tensor, rows)), batch_first=True).to(round_.device)

    def encode(_: Path, records: list[Record]) -> list[Tensor]:
        pairs = [pair for record in records for pair in candidates(record)]
        encodings = tokenizer.encode_batch(pairs, is_pretokenized=True)
        order = sorted(range(len(pairs)), key=lambda index: len(encodings[index]))
        features = {}
        for start in range(0, len(order), SEQUENCES_PER_PASS):
            some = order[start : start + SEQUENCES_PER_PASS]
            states = bert(
                pad([encodings[index].ids for index in some]),
                attention_mask=pad([encodings[index].attention_mask for index in some]),
                token_type_ids=pad([encodings[index].type_ids for index in some]),
            ).last_hidden_state.cpu()
            for index, own in zip(some, states, strict=True):
                encoding, (query, response) = encodings[index], pairs[index]
                owners = enumerate(zip(encoding.word_ids, encoding.type_ids, strict=True))
                ties = [(at, w + side * len(query)) for at, (w, side) in owners if w is not None]
                pieces, words = torch.tensor(ties).T
                sums = own.new_zeros(len(query) + len(response), own.shape[1])
                means = sums.index_add_(0, words, own[pieces]) / words.bincount()[:, None]
                features[index] = means.half()
        return [features[index] for index in range(len(pairs))]

    return encode


def folded_resnet(weights: Path) -> nn.Module:
    network = resnet50()
    network.fc = nn.Identity()
    network.load_state_dict(load_file(weights))
    for stage, stride in [(network.layer2, 2), (network.layer3, 2), (network.layer4, 1)]:
        stage[0].conv1.stride = stage[0].downsample[0].stride = (stride, stride)
        stage[0].conv2.stride = (1, 1)
    for module in list(network.eval().modules()):
        children = list(module.named_children())
        for (conv_name, conv), (norm_name, norm) in zip(children, children[1:], strict=False):
            if isinstance(norm, nn.BatchNorm2d):
                setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(module, norm_name, nn.Identity())
    return network.to(memory_format=torch.channels_last)


def canvas(images: Path, record: Record) -> tuple[Tensor, Tensor]:
    picture = Image.open(images / record["img_fn"]).convert("RGB")
    boxes = json.loads((images / record["metadata_fn"]).read_text())["boxes"]
    scale = min(CANVAS[0] / picture.width, CANVAS[1] / picture.height)
    size = (round(picture.width * scale), round(picture.height * scale))
    corner = ((CANVAS[0] - size[0]) // 2, (CANVAS[1] - size[1]) // 2)
    fitted = Image.new("RGB", CANVAS)
    fitted.paste(picture.resize(size, Image.Resampling.BILINEAR), corner)
    regions = torch.tensor([[0, 0, *picture.size], *(box[:4] for box in boxes)]) * scale
    pixels = normalize(to_tensor(fitted), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    return pixels, regions + torch.tensor(corner * 2)


def region_encoder(round_: Round) -> Encode:
    network = folded_resnet(round_.folder / "encoder" / "model.safetensors").to(round_.device)
    trunk, per_pass = nn.Sequential(*list(network.children())[:7]), IMAGES_PER_PASS[round_.device]

    def encode(folder: Path, records: list[Record]) -> list[Tensor]:
        images = list({record["img_fn"]: record for record in records}.values())
        features = []
        with ThreadPoolExecutor(round_.threads) as pool:
            for start in range(0, len(images), 16):
                some = images[start : start + 16]
                loaded = list(pool.map(lambda image: canvas(folder / "vcr1images", image), some))
                for first in range(0, len(loaded), per_pass):
                    pixels, boxes = zip(*loaded[first : first + per_pass], strict=True)
                    batch = torch.stack(pixels).to(round_.device, memory_format=torch.channels_last)
                    cells = roi_align(trunk(batch), [b.to(round_.device) for b in boxes], 7, 1 / 16)
                    cells = cells.contiguous(memory_format=torch.channels_last)
                    rows = network.layer4(cells).mean((2, 3)).half().cpu()
                    features += rows.split(list(map(len, boxes)))
        return features

    return encode


def siglip_encoder(round_: Round) -> Encode:
    encoder, device = round_.folder / "encoder", round_.device
    model = SiglipModel.from_pretrained(encoder, attn_implementation="sdpa").to(device)
    tokenizer = Tokenizer.from_file(str(encoder / "tokenizer.json"))
    tokenizer.enable_padding(length=64)
    tokenizer.enable_truncation(64)

    def text(sentence: list[str | list[int]]) -> str:
        return " ".join(token if isinstance(token, str) else "person" for token in sentence)

    def load(images: Path, record: Record) -> tuple[Tensor, Tensor]:
        picture = Image.open(images / record["img_fn"]).convert("RGB")
        boxes = json.loads((images / record["metadata_fn"]).read_text())["boxes"]
        regions = torch.tensor([[0, 0, *picture.size], *(box[:4] for box in boxes)])
        pixels = to_tensor(picture.resize((224, 224), Image.Resampling.BICUBIC)) * 2 - 1
        return pixels, regions / torch.tensor(picture.size * 2)

    def encode(folder: Path, records: list[Record]) -> list[Tensor]:
        images, features = list({record["img_fn"]: record for record in records}.values()), []
        with ThreadPoolExecutor(round_.threads) as pool:
            for start in range(0, len(images), 16):
                some = images[start : start + 16]
                loaded = pool.map(lambda image: load(folder / "vcr1images", image), some)
                pixels, boxes = zip(*loaded, strict=True)
                states = model.vision_model(torch.stack(pixels).to(device)).last_hidden_state
                for patches, own in zip(states, boxes, strict=True):
                    features.append(pool_regions(model.vision_model.head, patches, own.to(device)))
        each = ([r["question"], *r["answer_choices"], *r["rationale_choices"]] for r in records)
        distinct = list({text(sentence) for sentences in each for sentence in sentences})
        ids = torch.tensor([encoding.ids for encoding in tokenizer.encode_batch(distinct)])
        for some_ids in ids.split(SENTENCES_PER_PASS[device]):
            features.append(model.text_model(some_ids.to(device)).pooler_output)
        return [rows.half().cpu() for rows in features]

    return encode


@torch.no_grad()
def main() -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    round_ = Round()
    encoders = {"words": word_encoder, "regions": region_encoder, "siglip": siglip_encoder}
    encode = encoders[round_.work](round_)
    counts = []

    def prepare(folder: Path) -> None:
        records = list(map(json.loads, (folder / "train.jsonl").read_text().splitlines()))
        features = encode(folder, records)
        save_file({"values": torch.cat(features)}, folder / "peer.safetensors")
        counts.append(len(features) if round_.work == "regions" else len(records))

    prepare(round_.folder / "warm-up")
    seconds = round_.seconds(lambda: prepare(round_.folder))
    round_.report(counts[-1] / seconds)


if __name__ == "__main__":
    main()
