"""Writes a dataset folder in the layouts that benchmarks are published in, by their own tools.

    python xtask/peers/published_layouts.py SOURCE OUT

A folder in VCR's format becomes `Rowan/vcr`'s layout. A plain one becomes each of the others.
"""

import base64
import json
import shutil
import sys
from pathlib import Path
from string import ascii_uppercase as letters
from typing import Any

import datasets
import pandas as pd

Row = dict[str, Any]
HUB_NAMES = {"train": "train", "val": "validation", "test": "test"}


def write_parquet(rows: list[Row], folder: Path, split: str, shards: int = 2) -> None:
    table = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    folder.mkdir(parents=True, exist_ok=True)
    shards = min(shards, len(rows))
    for shard in range(shards):
        name = f"{HUB_NAMES[split]}-{shard:05}-of-{shards:05}.parquet"
        table.shard(shards, shard, contiguous=True).to_parquet(folder / name)


def tokens(sentence: list[str | list[int]]) -> list[Row]:
    return [
        {"kind": "text", "text": token, "object_indices": []}
        if isinstance(token, str)
        else {"kind": "objects", "text": None, "object_indices": token}
        for token in sentence
    ]


def write_vcr(source: Path, records: list[Row], out: Path, split: str) -> None:
    rows: dict[str, Row] = {}
    for record in records:
        name = record["img_fn"]
        if name not in rows:
            metadata = json.loads((source / "vcr1images" / record["metadata_fn"]).read_text())
            rows[name] = {
                "image": {"bytes": (source / "vcr1images" / name).read_bytes(), "path": None},
                "img_fn": name,
                "objects": record["objects"],
                "annotations": [],
            } | {key: metadata[key] for key in ["width", "height", "boxes"]}
        annotation = {"annot_id": record["annot_id"], "question_tokens": tokens(record["question"])}
        for task in ["answer", "rationale"]:
            annotation[f"{task}_choice_tokens"] = list(map(tokens, record[f"{task}_choices"]))
            annotation[f"{task}_label"] = -1 if split == "test" else record[f"{task}_label"]
        rows[name]["annotations"].append(annotation)
    write_parquet([rows[name] for name in sorted(rows)], out / "image_examples", split)
    questions = [annotation for row in rows.values() for annotation in row["annotations"]]
    (out / "questions").mkdir(exist_ok=True)
    name = f"{HUB_NAMES[split]}-00000-of-00001.parquet"
    datasets.Dataset.from_list(questions).to_parquet(out / "questions" / name)


def as_aokvqa(record: Row, image: Row) -> Row:
    return {
        "image": image,
        "question_id": record["id"],
        "question": record["question"],
        "choices": record["answers"],
        "correct_choice_idx": record["answer"],
        "direct_answers": str(record["answers"]),
        "difficult_direct_answer": False,
        "rationales": record.get("explanations"),
    }


def as_scienceqa(record: Row, image: Row) -> Row:
    return {
        "image": image,
        "question": record["question"],
        "choices": record["answers"],
        "answer": record["answer"],
        "hint": "",
        "subject": "natural science",
        "lecture": "",
        "solution": record.get("explanations", [""])[0],
    }


def as_mmstar(index: int, record: Row, image: Row) -> Row:
    choices = list(zip(letters, record["answers"], strict=False))
    question = f"{record['question']}\nOptions: " + ", ".join(f"{a}: {b}" for a, b in choices)
    if index % 2:
        hint = "Hint: Please answer the question and provide the correct option letter."
        lines = "".join(f"\n({letter}) {text}" for letter, text in choices)
        question = f"{hint}\nQuestion: {record['question']}\nChoices:{lines}"
    answer = letters[record["answer"]]
    return dict(index=index, question=question, image=image["bytes"], answer=answer, l2_category="")


def write_plain(source: Path, records: list[Row], out: Path, split: str) -> None:
    images = [{"bytes": (source / own["image"]).read_bytes(), "path": None} for own in records]
    write_parquet(list(map(as_aokvqa, records, images)), out / "a-okvqa/data", split)
    write_parquet(list(map(as_scienceqa, records, images)), out / "scienceqa/data", split, 1)
    if split != "val":
        return
    rows = list(map(as_mmstar, range(len(records)), records, images))
    pd.DataFrame(rows).to_parquet(out / "mmstar.parquet", compression="zstd")

    first_rows: dict[str, int] = {}
    for index, (row, record) in enumerate(zip(rows, records, strict=True)):
        first = first_rows.setdefault(record["image"], index)
        row["image"] = base64.b64encode(row["image"]).decode() if first == index else first
        row |= {"question": record["question"], "hint": None}
        row |= dict(zip(letters, record["answers"], strict=False))
        del row["l2_category"]
    pd.DataFrame(rows).to_csv(out / "vlmevalkit.tsv", sep="\t", index=False)

    for name in {record["image"] for record in records}:
        (out / "array" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, out / "array" / name)
    rows = [
        {"photo": own["image"], "prompt": own["question"], "candidates": own["answers"]}
        | {"gold": own["answers"][own["answer"]]}
        for own in records
    ]
    (out / "array/questions.json").write_text(json.dumps(rows, indent=1) + "\n")


def main() -> None:
    source, out = map(Path, sys.argv[1:])
    for split in HUB_NAMES:
        if (path := source / f"{split}.jsonl").exists():
            records = [json.loads(line) for line in path.read_text().splitlines()]
            (write_vcr if "img_fn" in records[0] else write_plain)(source, records, out, split)


if __name__ == "__main__":
    main()
