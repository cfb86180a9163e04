"""frameworks.py CASE QUOTA_MIB: runs one framework on the card, and prints what came of it as JSON."""

import ctypes
import json
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

MIB = 1 << 20
QUOTA = int(sys.argv[2]) * MIB
IN_SLICE = "GPUSLICE_TENANT" in os.environ

Answer = dict[str, Any]


def refuses(allocate: Callable[[], object], error: type[BaseException], words: str) -> bool | None:
    """Says whether asking for the whole quota gives the framework's own error. Returns None on the bare card."""
    if not IN_SLICE:
        return None
    try:
        allocate()
    except error as caught:
        return words in str(caught).lower().replace("_", " ")
    return False


def torch_answer(results: dict[str, Any], **more: object) -> Answer:
    import torch

    def allocate() -> object:
        return torch.empty(QUOTA, dtype=torch.uint8, device="cuda")

    refused = refuses(allocate, torch.cuda.OutOfMemoryError, "")
    sums = {name: float(result.detach().abs().double().sum()) for name, result in results.items()}
    return {"results": sums, "refused": refused, **more}


def gated_launches() -> int:
    count = ctypes.CDLL(None).gpuslice_gated_launches
    count.restype = ctypes.c_uint64
    return int(count())


def count_launches(operation: Callable[[], object]) -> dict[str, int]:
    import torch
    from torch.profiler import ProfilerActivity, profile

    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        before = gated_launches()
        operation()
        torch.cuda.synchronize()
        gated = gated_launches() - before
    on_card = [event.name for event in trace.events() if event.device_type.name == "CUDA"]
    return {"kernels": sum("HtoD" not in name and "DtoH" not in name for name in on_card), "gated": gated}


def torch_libraries() -> Answer:
    import torch
    from torch.nn import functional

    torch.manual_seed(0)
    square = torch.randn(1024, 1024, device="cuda")
    half = square.half()
    images = torch.randn(16, 32, 64, 64, device="cuda")
    filters = torch.randn(32, 32, 3, 3, device="cuda", requires_grad=True)
    heads = torch.randn(4, 8, 256, 64, device="cuda").half()
    operations: dict[str, Callable[[], object]] = {
        "cuBLAS": lambda: square @ square,
        "cuBLASLt": lambda: functional.linear(half, half, half[0]),
        "cuDNN forward": lambda: functional.conv2d(images, filters),
        "cuDNN backward": lambda: torch.autograd.grad(functional.conv2d(images, filters).sum(), filters)[0],
        "cuFFT": lambda: torch.view_as_real(torch.fft.rfft2(square)),
        "attention": lambda: functional.scaled_dot_product_attention(heads, heads, heads),
    }
    results = {name: operation() for name, operation in operations.items()}
    launches = {name: count_launches(operation) for name, operation in operations.items() if IN_SLICE}
    return torch_answer(results, launches=launches)


def small_model() -> Any:
    import torch

    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512)).to("cuda")


def torch_training() -> Answer:
    import torch

    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    # Batches of changing size make the allocator grow and shrink.
    for step in range(30):
        optimizer.zero_grad()
        model(torch.randn(512 * (1 + step % 7), 512, device="cuda")).square().mean().backward()
        optimizer.step()
        if step % 10 == 9:
            torch.cuda.empty_cache()
    return torch_answer({"weights": model[0].weight})


def torch_compiled() -> Answer:
    """Inductor's kernels come from Triton, are tuned by the program's own timings, and are replayed as a graph."""
    import torch

    model = torch.compile(small_model(), mode="reduce-overhead")
    batch = torch.ones(64, 512, device="cuda")
    with torch.no_grad():
        outputs = [model(batch * step).clone() for step in range(5)]
    return torch_answer({"outputs": torch.cat(outputs)})


def torch_graphs() -> Answer:
    import torch

    model = small_model()
    batch = torch.ones(64, 512, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(batch)
        with torch.cuda.graph(graph):
            output = model(batch)
        for step in range(200):
            batch.fill_(step / 100)
            graph.replay()
    return torch_answer({"output": output})


def torch_loader() -> Answer:
    import torch

    model = small_model()
    rows = torch.utils.data.TensorDataset(torch.randn(4096, 512))
    loader = torch.utils.data.DataLoader(rows, 256, num_workers=3, pin_memory=True, multiprocessing_context="fork")
    with torch.no_grad():
        outputs = [model(batch.to("cuda", non_blocking=True)) for _ in range(2) for (batch,) in loader]
    return torch_answer({"outputs": torch.cat(outputs)})


def torch_nccl() -> Answer:
    import torch
    from torch import distributed

    with tempfile.TemporaryDirectory() as folder:
        distributed.init_process_group("nccl", init_method=f"file://{folder}/store", rank=0, world_size=1)
        values = torch.arange(MIB, dtype=torch.float32, device="cuda")
        distributed.all_reduce(values)
        answer = torch_answer({"reduced": values})
        distributed.destroy_process_group()
    return answer


def ctypes_nccl() -> Answer:
    """Calls NCCL through ctypes, as vLLM does. PyTorch only brings the library and the buffers."""
    import torch

    source = torch.arange(MIB, dtype=torch.float32, device="cuda")
    target = torch.zeros_like(source)
    nccl = ctypes.CDLL("libnccl.so.2")
    communicator = ctypes.c_void_p()
    ends = [ctypes.c_void_p(buffer.data_ptr()) for buffer in (source, target)]
    # These are NCCL's numbers for the type and the operation.
    float32 = 7
    add = 0
    codes = [
        nccl.ncclCommInitAll(ctypes.byref(communicator), 1, None),
        nccl.ncclAllReduce(*ends, ctypes.c_size_t(MIB), float32, add, communicator, None),
    ]
    if any(codes):
        raise RuntimeError(f"NCCL gave {codes}")
    answer = torch_answer({"reduced": target})
    if IN_SLICE:
        answer["refused"] &= nccl.ncclMemAlloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(QUOTA)) != 0
    return answer


def triton_kernel() -> Answer:
    import torch
    import triton

    # Triton resolves a kernel's names among the globals.
    global tl
    import triton.language as tl

    @triton.jit
    def square(values):  # type: ignore[no-untyped-def]
        places = values + tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(places, tl.load(places) * tl.load(places))

    values = torch.linspace(0, 1, MIB, device="cuda")
    square[(MIB // 1024,)](values)
    return torch_answer({"squares": values})


def jax_products() -> Answer:
    import jax

    if jax.default_backend() != "gpu":
        return {"missing": "JAX's CUDA plugin"}
    square = jax.random.normal(jax.random.key(0), (1024, 1024))
    product = float(jax.jit(lambda x: abs(x @ x).sum())(square))
    pool = jax.devices()[0].memory_stats()["bytes_limit"]
    if IN_SLICE and abs(pool / QUOTA - 0.75) > 0.05:
        raise RuntimeError(f"JAX took {pool // MIB} MiB, not 75% of the slice")
    refused = refuses(lambda: jax.numpy.ones(QUOTA // 4).block_until_ready(), Exception, "resource exhausted")
    return {"results": {"product": product}, "refused": refused}


def cupy_products() -> Answer:
    import cupy

    square = cupy.linspace(0, 1, MIB, dtype="float32").reshape(1024, 1024)
    refused = refuses(lambda: cupy.empty(QUOTA, dtype="uint8"), cupy.cuda.memory.OutOfMemoryError, "")
    return {"results": {"product": float(cupy.sin(square @ square / 1024).sum())}, "refused": refused}


def numba_kernel() -> Answer:
    import numpy
    from numba import cuda

    @cuda.jit
    def square(values: Any) -> None:
        values[cuda.grid(1)] **= 2

    values = cuda.to_device(numpy.linspace(0, 1, MIB))
    square[MIB // 256, 256](values)
    refused = refuses(lambda: cuda.device_array(QUOTA, dtype="uint8"), Exception, "out of memory")
    return {"results": {"squares": float(values.copy_to_host().sum())}, "refused": refused}


def llm_server() -> Answer:
    """As vLLM: 90% of the total must be free, and the cache is that less what a profiling run needs."""
    import torch

    free_before, total = torch.cuda.mem_get_info()
    if free_before < total * 0.9:
        raise RuntimeError(f"vLLM would not start: {free_before // MIB} of {total // MIB} MiB are free")
    layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 8).to("cuda").half().eval()
    tokens = torch.randn(8, 512, 1024, device="cuda").half()
    with torch.no_grad():
        model(tokens)
        torch.cuda.empty_cache()
        free_after = torch.cuda.mem_get_info()[0]
        if total != QUOTA or free_after >= free_before:
            raise RuntimeError(f"total {total}; free {free_before} before profiling and {free_after} after")
        outside_torch = total - free_after - torch.cuda.memory_reserved()
        cache_bytes = int(total * 0.9) - torch.cuda.max_memory_allocated() - outside_torch
        cache = torch.zeros(cache_bytes, dtype=torch.uint8, device="cuda")
        for _ in range(20):
            model(tokens)
    torch.cuda.synchronize()
    return {"cache_mib": len(cache) // MIB}


if __name__ == "__main__":
    try:
        answer = globals()[sys.argv[1]]()
    except ModuleNotFoundError as missing:
        answer = {"missing": missing.name}
    print(json.dumps(answer))
