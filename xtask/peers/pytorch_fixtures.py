"""Writes one tensor in each of the ways that training scripts save theirs.

python xtask/peers/pytorch_fixtures.py crates/vcr-models/tests/pytorch
"""

import sys
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

WEIGHT = torch.tensor([[1.0, 2.0], [3.0, 4.5]])


class Python2Dict:
    """Pickles as Python 2's OrderedDict did, with its entries as an argument."""

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ([["layer.weight", WEIGHT]],)


def main() -> None:
    folder = Path(sys.argv[1])
    plain = {"layer.weight": WEIGHT}
    extras = {"seen": {1, 2}, "kept": frozenset("a"), "history": np.arange(3.0), "big": 10**700}
    saved = {
        "wrapped": ({"epoch": 3, "model": plain, "optimizer": {"state": {0: plain}}}, 2),
        "compiled": ({"module._orig_mod.layer.weight": WEIGHT}, 2),
        "f64": ({"layer.weight": WEIGHT.double()}, 2),
        "python-2": (Python2Dict(), 2),
        "protocol-1": ({"state_dict": plain, "done": True}, 1),
        "protocol-4": ({"model_state_dict": plain, **extras}, 4),
        "protocol-5": ({"state_dict": plain, **extras}, 5),
        "unsupported-integers": ({"layer.weight": WEIGHT.long()}, 2),
        "unsupported-module": (torch.nn.ReLU(), 2),
    }
    for name, (content, protocol) in saved.items():
        torch.save(
            content,
            folder / f"{name}.pt",
            pickle_protocol=protocol,
            _use_new_zipfile_serialization=name not in ("python-2", "protocol-4"),
        )


if __name__ == "__main__":
    main()
