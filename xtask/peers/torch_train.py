"""PyTorch's side of `cargo xtask bench-train`: whole training steps, and evaluation."""

import json
import re
from abc import ABC, abstractmethod
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from torch_batches import Batches
from torch_models import Uniter, Vanilla
from torch_rounds import Round

Passes = list[list[int]]

# From the names in our checkpoints to those in `torch_models`.
RENAMES = [
    (r"^(shared|answer)\.", "0."),
    (r"^rationale\.", "1."),
    (r"\.gamma$", ".weight"),
    (r"\.beta$", ".bias"),
    (r"lstm\.forward\.(\w+)\.(\w+)", r"lstm.\2_\1_l0"),
    (r"lstm\.reverse\.(\w+)\.(\w+)", r"lstm.\2_\1_l0_reverse"),
    ("_input_l0", "_ih_l0"),
    ("_recurrent_l0", "_hh_l0"),
    (r"\.attention\.output\.", ".attended."),
    (r"\.embeddings\.norm\.", ".text_norm."),
    (r"\.img_embeddings\.norm\.", ".region_norm."),
    (r"\.(attention|reattention|embeddings|img_embeddings)\.", "."),
]


def load(networks: nn.Module, weights: dict[str, Tensor]) -> None:
    state = {name: bias for name, bias in networks.state_dict().items() if "bias_hh" in name}
    for name, tensor in weights.items():
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        state[name] = tensor.T if tensor.dim() == 2 and "_embeddings" not in name else tensor
    networks.load_state_dict(state)


def similarity(maps: Tensor, target: Tensor, mask: Tensor, align: dict[str, Any]) -> Tensor:
    if align["similarity"] == "dot":
        return (maps * target).sum(2)
    real = mask[:, None].float()

    def dcg(scores: Tensor) -> Tensor:
        above = torch.sigmoid(align["alpha"] * (scores[..., None, :] - scores[..., None]))
        ranks = 0.5 + (above * real[:, :, None]).sum(3)
        return ((2**target - 1) * real / torch.log2(1 + ranks)).sum(2)

    places = torch.arange(target.shape[2], device=target.device)
    ideal = ((2 ** target.sort(descending=True)[0] - 1) / torch.log2(2 + places)).sum(2)
    return dcg(maps) / ideal


class Trainer(ABC):
    def __init__(self, round_: Round, batches: Batches, networks: nn.Module) -> None:
        self.settings, self.device = round_.settings, round_.device
        self.batches, self.networks = batches, networks.to(self.device)

        chosen = self.settings["optimizer"]
        learnt = [p for p in self.networks.parameters() if p.requires_grad]
        is_adamw = chosen["kind"] == "adamw"
        groups = [
            {"params": [p for p in learnt if p.dim() > 1 or not is_adamw]},
            {"params": [p for p in learnt if p.dim() == 1 and is_adamw], "weight_decay": 0.0},
        ]
        self.optimizer = (torch.optim.AdamW if is_adamw else torch.optim.Adam)(
            groups,
            lr=chosen["learning_rate"],
            betas=(chosen["beta1"], chosen["beta2"]),
            eps=chosen["epsilon"],
            weight_decay=chosen["weight_decay"],
            fused=True,
        )
        self.half = {"bf16": torch.bfloat16, "f16": torch.float16}.get(
            self.settings["train"]["precision"]
        )
        self.scaler = torch.amp.GradScaler(
            self.device, self.settings["train"]["loss_scale"], enabled=self.half is torch.float16
        )

    @abstractmethod
    def forward(self, asked: list[int]) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        """Each task's scores and maps, and which objects are real."""

    @abstractmethod
    def load(self, weights: dict[str, Tensor]) -> None:
        """Takes the weights of one of our checkpoints."""

    def loss(self, asked: list[int]) -> Tensor:
        with torch.autocast(self.device, self.half, enabled=self.half is not None):
            outputs, mask = self.forward(asked)
        labels, align = self.batches.labels(asked), self.settings["align"]
        rows, terms = torch.arange(len(asked), device=self.device), []
        for task, (scores, maps) in enumerate(outputs):
            terms.append(functional.cross_entropy(scores.float(), labels[task]))
            if align["similarity"] != "none":
                target = outputs[1 - task][1][rows, labels[1 - task], None]
                maps, target = (
                    x.float().reshape(*x.shape[:2], -1, x.shape[-1]) for x in (maps, target)
                )
                pairs = zip(maps.unbind(2), target.unbind(2), strict=True)
                found = torch.stack([similarity(*pair, mask, align) for pair in pairs]).mean(0)
                logits = found / align["temperature"]
                terms.append(align["lambda"] / 2 * functional.cross_entropy(logits, labels[task]))
        return torch.stack(terms).sum()

    def step(self, passes: Passes) -> Tensor:
        total = torch.zeros((), device=self.device)
        for asked in passes:
            loss = self.loss(asked) * len(asked) / sum(map(len, passes))
            self.scaler.scale(loss).backward()
            total += loss.detach()
        limit = self.settings["optimizer"]["clip_norm"] or torch.inf
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.networks.parameters(), limit, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return total

    def retried(self, passes: Passes) -> float:
        """The loss of a step that, like ours, is tried again after an overflow."""
        while True:
            scale, loss = self.scaler.get_scale(), self.step(passes)
            if self.scaler.get_scale() >= scale or not loss.isfinite():
                return loss.item()

    @torch.inference_mode()
    def evaluate(self, passes: Passes) -> list[list[Tensor]]:
        self.networks.eval()
        outputs = (output for asked in passes for output in self.forward(asked)[0])
        return [[scores.softmax(1).cpu(), maps.cpu()] for scores, maps in outputs]


class FullTrainer(Trainer):
    def __init__(self, round_: Round, plan: dict[str, Any]) -> None:
        settings = round_.settings
        model = Vanilla if settings["model"]["kind"] == "vanilla" else Uniter
        count = 1 if settings["train"]["share_networks"] else 2
        networks = nn.ModuleList(model(settings["model"], plan["shape"]) for _ in range(count))
        super().__init__(round_, Batches(round_.folder, plan, round_.device), networks)

    def forward(self, asked: list[int]) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        objects = self.batches.objects(asked)
        networks = enumerate([self.networks[0], self.networks[-1]])
        outputs = [net(objects, self.batches.texts(asked, task)) for task, net in networks]
        return outputs, objects.mask

    def load(self, weights: dict[str, Tensor]) -> None:
        load(self.networks, weights)


def measure(round_: Round, plan: dict[str, Any], trainer: Trainer) -> None:
    if round_.work == "proof":
        trainer.load(load_file(round_.folder / "weights.safetensors"))
        print(json.dumps({"losses": [trainer.retried(passes) for passes in plan["timed"]]}))
        return

    def run(updates: list[Passes]) -> float:
        once = trainer.evaluate if round_.work == "eval" else trainer.step
        return round_.seconds(lambda: [once(passes) for passes in updates])

    run(plan["warm_up"])
    round_.report(len(plan["questions"]) / run(plan["timed"]))


def main() -> None:
    round_ = Round()
    plan = json.loads((round_.folder / "plan.json").read_text())
    measure(round_, plan, FullTrainer(round_, plan))


if __name__ == "__main__":
    main()
