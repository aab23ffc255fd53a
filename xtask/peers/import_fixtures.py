"""Writes the importers' test fixtures in the published layouts, with the libraries that made those.

    python xtask/peers/import_fixtures.py crates/vcr-data/tests/import/fixtures

A row of features says where it belongs: `[kind, image number, row, 0.5]` for a region, and
`[question, given answer or -1, choice, word]` for a word.
"""

import base64
import csv
import io
import json
import pickle
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import lmdb
import lz4.frame
import msgpack
import msgpack_numpy
import numpy as np
import PIL.Image

Arrays = dict[str, Any]
# Pixel boxes, and their features.
Regions = tuple[np.ndarray, np.ndarray]

WHOLE, OBJECT, DETECTION = 1, 2, 3
PACKED_ARRAY = ("nd", "type", "shape", "data")

SPLITS = ["train", "val", "test"]
SIZE = [64, 48]
CLASSES = ["person", "coffee cup", "person"]
QUESTION = ["Why", "are", [0, 1], "at", "the", "table", "?"]
ANSWERS = [["Yes"], [[0], "is", "hungry"], [[1, 0], "like", "soup", "."], ["No", "."]]
RATIONALES = [[[1], "is", "hot"], ["Soup"], ["No", [0]], ["The", "table", "is", "hot", "."]]
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
TOKENS = (
    SPECIALS + "Why are at the The table ? . Yes No is hungry like soup Soup hot coffee cup".split()
)


class Image(NamedTuple):
    split: str
    number: int
    objects: int
    questions: range

    @property
    def id(self) -> str:
        return f"{self.split}-{self.number}"

    @property
    def stem(self) -> str:
        return f"clip_00.{self.number}@0"

    @property
    def path(self) -> str:
        return f"film/{self.stem}.png"

    @property
    def boxes(self) -> list[list[int]]:
        return [[20 * k, 4 * self.number, 20 * k + 16, 44] for k in range(self.objects)]

    def key(self, prefix: str) -> str:
        return f"{prefix}_{self.split}_{self.stem}.npz"


IMAGES = [
    Image("train", 1, 2, range(2)),
    Image("train", 2, 3, range(2, 4)),
    Image("val", 7, 3, range(2)),
    Image("val", 4, 2, range(2, 3)),
    Image("test", 5, 3, range(2)),
]


def records(image: Image) -> Iterable[dict[str, Any]]:
    for number in image.questions:
        labels = {"answer_label": (number + 1) % 4, "rationale_label": (3 - number) % 4}
        yield {
            "annot_id": f"{image.split}-{number}",
            "img_id": image.id,
            "img_fn": image.path,
            "metadata_fn": f"film/{image.stem}.json",
            "objects": CLASSES[: image.objects],
            "question": QUESTION[number:],
            "answer_choices": ANSWERS,
            "rationale_choices": RATIONALES,
        } | ({} if image.split == "test" else labels)


def words(sentence: list[Any]) -> list[str | int]:
    """A tag gives its objects' indices."""
    return [word for token in sentence for word in (token if isinstance(token, list) else [token])]


def token_ids(sentence: list[Any]) -> list[int]:
    ids = []
    for word in words(sentence):
        if isinstance(word, int) and CLASSES[word] == "person":
            ids.append(len(TOKENS) + word)
        else:
            ids += map(TOKENS.index, (CLASSES[word] if isinstance(word, int) else word).split())
    return ids


def write_dataset(folder: Path) -> None:
    (folder / "vcr1images/film").mkdir(parents=True)
    for image in IMAGES:
        path = folder / "vcr1images" / image.path
        picture = PIL.Image.new("RGB", (SIZE[0], SIZE[1]), (30 * image.number, 90, 160))
        picture.save(path)
        boxes, names = [[*box, 1] for box in image.boxes], CLASSES[: image.objects]
        metadata = {"width": SIZE[0], "height": SIZE[1], "boxes": boxes, "names": names}
        segms = [[[[x1, y1], [x2, y1], [x2, y2], [x1, y2]]] for x1, y1, x2, y2 in image.boxes]
        path.with_suffix(".json").write_text(json.dumps(metadata | {"segms": segms}))
        with (folder / f"{image.split}.jsonl").open("a") as file:
            file.writelines(json.dumps(record) + "\n" for record in records(image))
    model = {
        "type": "WordPiece",
        "vocab": {token: index for index, token in enumerate(TOKENS)},
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "BertPreTokenizer"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def features(kind: int, image: Image, rows: int) -> np.ndarray:
    return np.array([[kind, image.number, row, 0.5] for row in range(rows)], np.float32)


def annotated(image: Image, whole: bool) -> Regions:
    boxes = np.array([[0, 0, *SIZE], *image.boxes], np.float32)
    rows = np.vstack([features(WHOLE, image, 1), features(OBJECT, image, len(image.boxes))])
    return (boxes, rows) if whole else (boxes[1:], rows[1:])


def detected(image: Image, count: int = 4) -> Regions:
    """Detection k is object n - 1 - k, moved a pixel to the right; the rest are specks."""
    moved = [[x1 + 1, y1, x2 + 1, y2] for x1, y1, x2, y2 in reversed(image.boxes)]
    specks = [[row, 0, row + 1, 1] for row in range(len(moved), count)]
    return np.array(moved + specks, np.float32), features(DETECTION, image, count)


def extracted(
    boxes: np.ndarray, rows: np.ndarray, dtype: type = np.float16, confident: int = 0
) -> Arrays:
    """What UNITER's extractor saves."""
    corners = boxes / np.array(SIZE * 2)
    arrays = {
        "features": rows,
        "norm_bb": np.hstack([corners, corners[:, 2:] - corners[:, :2]]),
        "conf": np.where(np.arange(len(rows)) < confident, 0.9, 0.1),
        "soft_labels": np.zeros((len(rows), 3)),
    }
    return {name: array.astype(dtype) for name, array in arrays.items()}


def packed(arrays: Arrays) -> bytes:
    return msgpack.dumps(arrays, default=msgpack_numpy.encode, use_bin_type=True)


def packed_with_text_keys(arrays: Arrays) -> bytes:
    """As msgpack-numpy wrote arrays before it had `kind` and binary keys."""

    def encode(array: np.ndarray) -> Arrays:
        return {key: msgpack_numpy.encode(array)[key.encode()] for key in PACKED_ARRAY}

    return msgpack.dumps(arrays, default=encode, use_bin_type=True)


def compressed(arrays: Arrays) -> bytes:
    archive = io.BytesIO()
    np.savez_compressed(archive, **arrays)
    return archive.getvalue()


def write_lmdb(folder: Path, values: dict[str, bytes]) -> None:
    folder.mkdir(parents=True)
    with lmdb.open(str(folder), lock=False) as database, database.begin(write=True) as writer:
        for key, value in values.items():
            writer.put(key.encode(), value)


def write_img_db(folder: Path, values: dict[str, bytes]) -> None:
    write_lmdb(folder, values | {"__keys__": json.dumps(list(values)).encode()})


def write_uniter(folder: Path) -> None:
    """The first three databases hold all splits, and the other forms `val` alone."""
    objects = {i.key("vcr_gt"): packed(extracted(*annotated(i, False))) for i in IMAGES}
    write_img_db(folder / "annotated/feat_numbb100", objects)

    detections = {i.key("vcr"): extracted(*detected(i, 5)) for i in IMAGES}
    # Long enough for pages of its own, as every real value is.
    detections[IMAGES[2].key("vcr")]["soft_labels"] = np.zeros((5, 500), np.float16)
    values = {key: packed(arrays) for key, arrays in detections.items()}
    write_img_db(folder / "detections/feat_th0.2_max100_min10", values)
    counts = json.dumps(dict.fromkeys(detections, 4))
    (folder / "detections/nbb_th0.2_max100_min10.json").write_text(counts)

    examples = {}
    for image, record in ((i, r) for i in IMAGES for r in records(i)):
        example = {
            "input_ids": token_ids(record["question"]),
            "input_ids_as": [token_ids(text) for text in record["answer_choices"]],
            "input_ids_rs": [token_ids(text) for text in record["rationale_choices"]],
            "qa_target": record.get("answer_label", -1),
            "qar_target": record.get("rationale_label", -1),
            "img_fname": [image.key("vcr_gt"), image.key("vcr")],
        }
        examples[record["annot_id"]] = lz4.frame.compress(msgpack.dumps(record | example))
    # Unused keys between the others, so that the tree has a branch over several leaves.
    write_lmdb(folder / "text", examples | {f"val-{n}": bytes(400) for n in range(10, 22)})

    val = [image for image in IMAGES if image.split == "val"]
    objects = {i.key("vcr_gt"): compressed(extracted(*annotated(i, True))) for i in val}
    write_img_db(folder / "annotated-compressed/feat_numbb100_compressed", objects)
    values = {
        image.key("vcr"): packed_with_text_keys(extracted(*detected(image, 13), np.float32, count))
        for image, count in zip(val, [12, 2], strict=True)
    }
    write_img_db(folder / "detections-all/all", values)


def write_tsv(path: Path, rows: Iterable[tuple[object, Regions]]) -> None:
    with path.open("w", newline="") as file:
        for name, arrays in rows:
            cells = [base64.b64encode(array.tobytes()).decode() for array in arrays]
            csv.writer(file, delimiter="\t").writerow([name, *SIZE, len(arrays[0]), *cells])


def write_bottom_up(folder: Path) -> None:
    for name in ["annotated", "detections", "pixels"]:
        (folder / name).mkdir(parents=True)
    for image in IMAGES:
        np.savez(folder / "annotated" / image.key("vcr_gt"), **extracted(*annotated(image, False)))
        np.savez_compressed(folder / "detections" / image.key("vcr"), **extracted(*detected(image)))
        if image.split == "val":
            boxes, rows = detected(image)
            path, by_column = folder / "pixels" / f"{image.stem}.npz", np.asfortranarray(rows)
            np.savez(path, x=by_column, bbox=boxes, image_w=SIZE[0], image_h=SIZE[1])
    write_tsv(folder / "annotated.tsv", ((i.path, annotated(i, True)) for i in IMAGES))
    write_tsv(folder / "detections.tsv", ((i.id, detected(i)) for i in reversed(IMAGES)))


def write_tab_vcr(folder: Path, split: str) -> None:
    images = [image for image in IMAGES if image.split == split]
    matches = folder / f"{split}_pickles_first_sense_match"
    matches.mkdir(parents=True)
    for name, regions in [("attribute", lambda i: annotated(i, True)), ("new_tag", detected)]:
        with h5py.File(folder / f"{name}_features_{split}.h5", "w") as file:
            for image in images:
                boxes, rows = regions(image)
                group = file.create_group(str(image.number))
                group["features"] = rows
                # The original ignores the attribute file's boxes, so they may be anything.
                group["boxes"] = boxes if name == "new_tag" else np.zeros_like(boxes)
                group["obj_indices"] = np.arange(len(rows))

    # Only a split's first question has matches, and none in `test` has.
    ids = [record["annot_id"] for image in images for record in records(image)]
    # As in the published files, the words that name one class share its list of detections.
    table = [3, 1]
    questions: dict[str, Any] = {annot_id: {} for annot_id in ids}
    answers: dict[str, Any] = {annot_id: [{}, {}, {}, {}] for annot_id in ids}
    rationales: dict[str, Any] = {annot_id: [{}, {}, {}, {}] for annot_id in ids}
    if split != "test":
        questions[ids[0]] = {5: table}
        answers[ids[0]][2] = {0: table, 2: [2]}
        rationales[ids[0]][3] = {1: table, 3: table}
    for name, by_id in [("question", questions), ("answer", answers), ("rationale", rationales)]:
        (matches / f"{name}_annotid2detidx.pkl").write_bytes(pickle.dumps(by_id, protocol=3))


def write_r2c(folder: Path, split: str) -> None:
    folder.mkdir(exist_ok=True)
    questions = [record for i in IMAGES if i.split == split for record in records(i)]
    for task in ["answer", "rationale"]:
        with h5py.File(folder / f"bert_da_{task}_{split}.h5", "w") as file:
            for number, record in enumerate(questions):
                givens = {task: -1 if task == "answer" else record.get("answer_label")}
                if givens[task] is None:
                    givens = {f"{task}{answer}": answer for answer in range(4)}
                group = file.create_group(str(number))
                for name, given in givens.items():
                    answer = [] if given == -1 else record["answer_choices"][given]
                    query = len(words(record["question"] + answer))
                    for choice, response in enumerate(record[f"{task}_choices"]):
                        length = query + len(words(response))
                        rows = [[number, given, choice, word] for word in range(length)]
                        group[f"ctx_{name}{choice}"] = np.array(rows[:query], np.float16)
                        group[f"answer_{name}{choice}"] = np.array(rows[query:], np.float16)


def main(folder: Path) -> None:
    for name in ["dataset", "uniter", "bottom-up", "tab-vcr", "r2c"]:
        shutil.rmtree(folder / name, ignore_errors=True)
    write_dataset(folder / "dataset")
    write_uniter(folder / "uniter")
    write_bottom_up(folder / "bottom-up")
    for split in SPLITS:
        write_tab_vcr(folder / "tab-vcr", split)
        write_r2c(folder / "r2c", split)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
