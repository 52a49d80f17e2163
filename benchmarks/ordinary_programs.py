"""Programs as people write them, with reads and real batches. ordinary.py times them.

The models are small, so that what a step costs beyond native is the link's.
"""

import contextlib
import functools
import importlib.util
import io
import logging
import random
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from worker import serve

WARM_STEPS, STEPS = 4, 20
ALL_STEPS = WARM_STEPS + STEPS
PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "ihc.png")

Tick = Callable[[], None]  # A program calls it after each step.


@functools.cache
def _photographs(size: int, count: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Batches of random crops of scikit-image's samples, normalized as for ImageNet."""
    from PIL import Image

    folder = Path(importlib.util.find_spec("skimage").origin).with_name("data")
    sources = [Image.open(folder / name).convert("RGB") for name in PHOTOGRAPHS]
    chance = random.Random(0)

    def crop(source: Any) -> np.ndarray:
        side = chance.uniform(0.3, 1) * min(source.size)
        left, top = (chance.uniform(0, length - side) for length in source.size)
        box = left, top, left + side, top + side
        return np.asarray(source.resize((size, size), Image.Resampling.BILINEAR, box))

    mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    batches = []
    for _ in range(WARM_STEPS):
        labels = [chance.randrange(len(sources)) for _ in range(count)]
        pixels = torch.from_numpy(np.stack([crop(sources[label]) for label in labels]))
        images = ((pixels / 255 - mean) / deviation).permute(0, 3, 1, 2).contiguous()
        batches.append((images, torch.tensor(labels)))
    return batches


def _classify(size: int, count: int, device: str, tick: Tick) -> float:
    batches = _photographs(size, count)
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, len(PHOTOGRAPHS))),
    ).to(device)
    optimizer, total, correct = torch.optim.Adam(model.parameters()), 0.0, 0
    for step in range(ALL_STEPS):
        images, labels = (each.to(device) for each in batches[step % len(batches)])
        scores = model(images)
        loss = nn.functional.cross_entropy(scores, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
        correct += (scores.argmax(1) == labels).sum().item()
        tick()
    return float(total + correct)


def _language_model() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 64, "vocab_size": 500}
    config = transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=1)
    return transformers.GPT2LMHeadModel(config)


def _trainer(device: str, tick: Tick) -> float:
    import transformers

    class Ticking(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            tick()

    model, tokens = _language_model(), torch.randint(500, (8 * ALL_STEPS, 64))
    rows = [{"input_ids": t, "labels": t, "attention_mask": torch.ones_like(t)} for t in tokens]
    with tempfile.TemporaryDirectory() as folder:
        options = transformers.TrainingArguments(
            folder, num_train_epochs=1, save_strategy="no", report_to=[], use_cpu=device == "cpu"
        )
        trainer = transformers.Trainer(model, options, train_dataset=rows, callbacks=[Ticking()])
        return float(trainer.train().training_loss)


def _generate(device: str, tick: Tick) -> float:
    model = _language_model().to(device).eval()
    model.register_forward_hook(lambda *_: tick())
    prompt = torch.tensor([[5, 6, 7]]).to(device)
    lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), ALL_STEPS)
    return float(model.generate(prompt, attention_mask=prompt > 0, **lengths).sum())


def _lightning(device: str, tick: Tick) -> float:
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1))

        def training_step(self, batch: torch.Tensor) -> torch.Tensor:
            self.log("loss", loss := self.layers(batch).square().mean(), prog_bar=True)
            tick()
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters())

    torch.manual_seed(0)
    data = torch.utils.data.DataLoader(torch.randn(32 * ALL_STEPS, 64), 32)
    trainer = lightning.Trainer(
        accelerator=device, devices=1, max_epochs=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(Regression(), data)
    return float(trainer.callback_metrics["loss"])


PROGRAMS: dict[str, Callable[[str, Tick], float]] = {
    "Hugging Face `Trainer`": _trainer,
    "Lightning, with its progress bar": _lightning,
    "Hugging Face `generate`, a token": _generate,
    "128 photographs of 32×32, two reads": functools.partial(_classify, 32, 128),
    "16 photographs of 224×224, two reads": functools.partial(_classify, 224, 16),
}


class Runner:
    def __init__(self, device: str) -> None:
        self._device = device
        self._rgpu = importlib.import_module("rgpu") if hasattr(torch, "rgpu") else None
        torch.backends.cudnn.allow_tf32 = False

    def names(self) -> list[str]:
        return list(PROGRAMS)

    def _look(self) -> np.ndarray:
        stats = self._rgpu.stats() if self._rgpu else {}
        moved = stats.get("bytes_out", 0) + stats.get("bytes_in", 0)
        return np.array([time.perf_counter(), stats.get("waits", 0), moved])

    def run(self, name: str) -> dict[str, float]:
        """Return figures for one steady step, with the device's work on it done."""
        steps, looks = 0, []

        def tick() -> None:
            nonlocal steps
            steps += 1
            if steps in (WARM_STEPS, ALL_STEPS):
                torch.get_device_module(self._device).synchronize()
                looks.append(self._look())

        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            result = PROGRAMS[name](self._device, tick)
        seconds, waits, moved = (looks[1] - looks[0] - [0, 1, 0]) / STEPS
        return {"seconds": seconds, "waits": waits, "bytes": moved, "result": result}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    serve(Runner(sys.argv[1]))
