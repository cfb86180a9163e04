#!/usr/bin/env python3
"""models.py train|decode [SECONDS [START]]: PyTorch tenants that report as load.c does.

train is ResNet-50 training at batch 128 in bf16; decode is a GPT-2-sized forward pass replayed
from a CUDA graph. Weights are random, so nothing is downloaded. Without SECONDS, it prints its
count of steps after each one, for `gpuslice bench`.
"""
import itertools
import json
import os
import sys
import threading
import time

import torch


def train():
    import torchvision
    model = torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    images = torch.randn(128, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
    labels = torch.randint(1000, (128,), device="cuda")

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
    return step


@torch.no_grad()
def decode():
    layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 24).cuda().bfloat16().eval()
    tokens = torch.randn(32, 8, 1024, device="cuda", dtype=torch.bfloat16)
    model(tokens)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model(tokens)
    return lambda keep=(model, tokens): graph.replay()


def report(start, windows):
    seen = []
    for i in range(windows + 1):
        time.sleep(max(0, start + i / 4 - time.monotonic()))
        seen.append(steps)
    print(json.dumps({"windows": [b - a for a, b in itertools.pairwise(seen)]}), flush=True)
    os._exit(0)


step = {"train": train, "decode": decode}[sys.argv[1]]()
for _ in range(3):
    step()
torch.cuda.synchronize()
steps = 0
start = float(sys.argv[3]) if len(sys.argv) > 3 else 0
if start and time.monotonic() > start:
    print(f"models: ready {time.monotonic() - start:.1f} s late", file=sys.stderr)
start = max(start, time.monotonic())
is_timed = len(sys.argv) > 2
if is_timed:
    threading.Thread(target=report, args=(start, int(sys.argv[2]) * 4)).start()
time.sleep(max(0, start - time.monotonic()))
while True:
    step()
    torch.cuda.synchronize()
    steps += 1
    if not is_timed:
        print(steps, flush=True)
