"""Stock PyTorch trains a small transformer. It prints its losses and, under the shim, its waits."""

import ctypes
import json
import sys

import torch
from torch import nn

torch.backends.cudnn.enabled = "--no-cudnn" not in sys.argv  # As many programs do.
torch.backends.cuda.enable_cudnn_sdp(torch.backends.cudnn.enabled)
count_waits = getattr(ctypes.CDLL("libcuda.so.1"), "outboard_shim_waits", lambda: 0)

torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
model = nn.Sequential(nn.Embedding(100, 64), nn.TransformerEncoder(layer, 2), nn.Linear(64, 100))
model.cuda()
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
losses, waits = [], []
for step in range(16):
    before = count_waits()
    tokens = torch.randint(100, (4, 32)).pin_memory().cuda(non_blocking=True)
    with torch.autocast("cuda", torch.bfloat16, enabled=step % 2 == 1):
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    losses.append(loss.detach())
    waits.append(count_waits() - before)
print(json.dumps({"losses": torch.stack(losses).tolist(), "waits": waits}))
