"""Writes the token ids that transformers gives real text, for the test `pretrained_token_ids`.

Each FILE is a plain dataset's split, or a JSON object of records as MathVista has them.
Use transformers 4: version 5 leaves out the rule for digits in SmolVLM's tokenizer.json.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import transformers as tf
from huggingface_hub import snapshot_download

MODELS = {
    "google/siglip-base-patch16-224": "siglip",
    "google/siglip2-base-patch16-224": "siglip",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "smolvlm",
    "HuggingFaceTB/SmolVLM-500M-Instruct": "smolvlm",
    "google-bert/bert-base-uncased": "bert",
    "google-bert/bert-base-cased": "bert",
}
# The processor's text for one image of one token.
IMAGE = "<fake_token_around_image><global-img><image><fake_token_around_image>"


def texts_in(file: Path) -> list[str]:
    content = file.read_text(encoding="utf-8")
    if file.suffix == ".json":
        records = list(json.loads(content).values())
    else:
        records = [json.loads(line) for line in content.split("\n") if line]
    choices = [text for own in records for text in own.get("answers") or own.get("choices") or []]
    return sorted({text for text in [own["question"] for own in records] + choices if text.strip()})


def token_ids(kind: str, folder: str, texts: list[str]) -> list[list[int]]:
    tokenizer: Any = tf.AutoTokenizer.from_pretrained(folder)
    if kind == "siglip":
        # Both were trained on lower case, and SigLIP 2 leaves that to its caller.
        options = {"padding": "max_length", "max_length": 64, "truncation": True}
        return [tokenizer(text.lower(), **options).input_ids for text in texts]
    if kind == "smolvlm":
        texts = [conversation(tokenizer, text) for text in texts]
    return [tokenizer(text, add_special_tokens=False).input_ids for text in texts]


def conversation(tokenizer: tf.PreTrainedTokenizerBase, text: str) -> str:
    """`text` as both the question and the answer."""
    said = {"type": "text", "text": text}
    turns = [
        {"role": "user", "content": [{"type": "image"}, said]},
        {"role": "assistant", "content": [said]},
    ]
    rendered: str = tokenizer.apply_chat_template(turns, tokenize=False)
    return rendered.replace("<image>", IMAGE, 1).removesuffix("\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE")
    parser.add_argument("--each", type=int, default=1000, help="the most strings from one file")
    arguments = parser.parse_args()

    draw, texts = random.Random(0), []
    for file in arguments.files:
        own = texts_in(file)
        texts += draw.sample(own, min(len(own), arguments.each))
    models = []
    for name, kind in MODELS.items():
        folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model", "*.jinja"])
        models.append({"kind": kind, "folder": folder, "ids": token_ids(kind, folder, texts)})
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "tokens.json").write_text(json.dumps({"texts": texts, "models": models}))


if __name__ == "__main__":
    main()
