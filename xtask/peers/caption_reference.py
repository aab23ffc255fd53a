"""BLEU-4, ROUGE-L and CIDEr as `pycocoevalcap` gives them. Its tokeniser needs Java.

    python xtask/peers/caption_reference.py [PREDICTIONS.jsonl SPLIT.jsonl] > reference.json

It scores the explanations of the rightly answered questions, or without files some generated ones.
"""

import json
import random
import sys
from pathlib import Path

from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

PARTS = [
    ["The dog", "A man's cat", "Two T-shirts", "It", "The (red) ball, too,"],
    ["can't be", "cannot be", "is", "isn't just", "is very, very"],
    ["on the grass", "in a box", "wet; it rains", '"asleep"', "3.5 metres up"],
    [".", "!", "", " and on the grass.", ", so it is not in a box."],
]


def generated() -> list[list[str]]:
    """For each question, what was written and then its references."""
    rng = random.Random(0)

    def sentence() -> str:
        *words, end = map(rng.choice, PARTS)
        return " ".join(words) + end

    return [[sentence() for _ in range(2 + number % 3)] for number in range(30)]


def read(predictions: str, split: str) -> list[list[str]]:
    lines, records = (
        map(json.loads, Path(name).read_text().splitlines()) for name in (predictions, split)
    )
    return [
        [line["explanation"], *record["explanations"]]
        for line, record in zip(lines, records, strict=True)
        if line["answer"] == record["answers"][record["answer"]]
    ]


def main() -> None:
    texts = read(*sys.argv[1:]) if sys.argv[1:] else generated()
    captions = {at: [{"caption": text} for text in own] for at, own in enumerate(texts)}
    tokens = PTBTokenizer().tokenize(captions)
    written = {at: own[:1] for at, own in tokens.items()}
    references = {at: own[1:] for at, own in tokens.items()}
    scores = {
        "bleu_4": Bleu().compute_score(references, written, verbose=0)[0][3],
        "rouge_l": Rouge().compute_score(references, written)[0],
        "cider": Cider().compute_score(references, written)[0],
    }
    print(json.dumps({"scores": scores, "texts": texts, "tokens": list(tokens.values())}))


if __name__ == "__main__":
    main()
