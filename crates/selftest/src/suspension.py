"""A notebook in PyTorch. It answers each line of stdin as `gpuslice worker notebook` does."""

import json
import sys

import torch

data = torch.randn(4096, 4096, device="cuda")
product = data @ data
if "profiled" in sys.argv:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
        product = data @ data
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    replayed = data @ data
print("true", flush=True)

for line in sys.stdin:
    if line.strip() == "free":
        went_well = torch.cuda.mem_get_info()[1] > 0
    else:
        graph.replay()
        went_well = torch.allclose(replayed, product) and bool(torch.ones(1 << 26, device="cuda").all())
    print(json.dumps([went_well, 0]), flush=True)
