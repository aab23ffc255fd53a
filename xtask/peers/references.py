"""What the scripts that write references share."""

import argparse
from pathlib import Path

from PIL import Image, ImageDraw


def drawn_picture() -> Image.Image:
    picture = Image.new("RGB", (768, 320), "skyblue")
    pen = ImageDraw.Draw(picture)
    for index in range(24):
        x, y = index * 131 % 700, index * 71 % 280
        colour = (index * 53 % 256, index * 101 % 256, index * 197 % 256)
        pen.ellipse((x, y, x + 30 + 4 * index, y + 70), colour)
    return picture


def read_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("out", type=Path)
    parser.add_argument("--pretrained", action="store_true")
    parser.add_argument("--image", type=Path)
    return parser.parse_args()
