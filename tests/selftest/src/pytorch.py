"""Runs one operation of each of PyTorch's GPU libraries, and prints what came of it as JSON."""

import ctypes
import json
import sys
from collections.abc import Callable

import torch
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile

MIB = 1 << 20


def gated_launches() -> int:
    """The shim's count, or zero on the bare card."""
    count = getattr(ctypes.CDLL(None), "gpuslice_gated_launches", None)
    if count is None:
        return 0
    count.restype = ctypes.c_uint64
    return int(count())


def operations() -> dict[str, Callable[[], torch.Tensor]]:
    torch.manual_seed(0)
    square = torch.randn(1024, 1024, device="cuda")
    half = square.half()
    images = torch.randn(16, 32, 64, 64, device="cuda", requires_grad=True)
    filters = torch.randn(32, 32, 3, 3, device="cuda", requires_grad=True)
    heads = torch.randn(4, 8, 256, 64, device="cuda").half()
    return {
        "cuBLAS": lambda: square @ square,
        "cuBLASLt": lambda: functional.linear(half, half, half[0]),
        "cuDNN forward": lambda: functional.conv2d(images, filters),
        "cuDNN backward": lambda: torch.autograd.grad(functional.conv2d(images, filters).sum(), filters)[0],
        "cuFFT": lambda: torch.fft.rfft2(square),
        "attention": lambda: functional.scaled_dot_product_attention(heads, heads, heads),
    }


def observe(operation: Callable[[], torch.Tensor]) -> dict[str, float]:
    operation()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        before = gated_launches()
        result = operation()
        torch.cuda.synchronize()
        gated = gated_launches() - before
    on_card = [event.name for event in trace.events() if event.device_type.name == "CUDA"]
    kernels = [name for name in on_card if not name.startswith(("Memcpy", "Memset"))]
    return {"kernels": len(kernels), "gated": gated, "checksum": float(result.detach().abs().double().sum())}


def memory(quota_mib: int) -> dict[str, int | bool]:
    try:
        torch.empty(quota_mib * MIB, dtype=torch.uint8, device="cuda")
        refused = False
    except torch.cuda.OutOfMemoryError:
        refused = True
    torch.ones(MIB, device="cuda").sum().item()
    return {"total_mib": torch.cuda.mem_get_info()[1] // MIB, "refused": refused}


results = {name: observe(operation) for name, operation in operations().items()}
print(json.dumps({"operations": results, "memory": memory(int(sys.argv[1]))}))
