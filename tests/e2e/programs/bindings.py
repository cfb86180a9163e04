"""Uses the card through NVIDIA's own Python packages, which reach the driver by cuGetProcAddress."""

import array
import ctypes
import json
import os

import pynvml
from cuda.bindings import driver


def must(answer):
    assert answer[0] == 0, answer
    return answer[-1]


must(driver.cuInit(0))
must(driver.cuCtxSetCurrent(must(driver.cuDevicePrimaryCtxRetain(0))))
big = driver.cuMemAlloc(3 << 30)[0]
block, stream = must(driver.cuMemAlloc(64)), must(driver.cuStreamCreate(1))
module = must(driver.cuModuleLoadData(b".version 7.0\n.visible .entry idle() { ret; }\0"))
must(driver.cuLaunchKernel(must(driver.cuModuleGetFunction(module, b"idle")), 1, 1, 1, 32, 1, 1, 0, stream, 0, 0))
must(driver.cuMemsetD32Async(block, 7, 16, stream))
must(driver.cuStreamSynchronize(stream))
words = array.array("I", [0] * 16)
must(driver.cuMemcpyDtoH(words, block, 64))

pynvml.nvmlInit()
card = pynvml.nvmlDeviceGetHandleByIndex(0)
gated = getattr(ctypes.CDLL(None), "gpuslice_gated_launches", lambda: None)
seen = {
    "name": pynvml.nvmlDeviceGetName(card),
    "total_mib": must(driver.cuMemGetInfo()) >> 20,
    "big": int(big),
    "read": words[15],
    "gated": gated(),
    "listed": os.getpid() in [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card)],
}
print(json.dumps(seen))
