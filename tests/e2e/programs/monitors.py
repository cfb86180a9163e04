"""What the usual monitors show, beside what CUDA does."""

import importlib
import json
import os

import pynvml
from cuda.bindings import driver

driver.cuInit(0)
driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
driver.cuMemAlloc(1000 << 20)
_, free, total = driver.cuMemGetInfo()


def view(cards, index, total, used, pids):
    return {"cards": cards, "index": index, "total": total, "used": used, "own_processes_only": pids == [os.getpid()]}


pynvml.nvmlInit()
card = pynvml.nvmlDeviceGetHandleByIndex(0)
first, second = pynvml.nvmlDeviceGetMemoryInfo(card), pynvml.nvmlDeviceGetMemoryInfo(card, pynvml.nvmlMemory_v2)
pids = [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card)]
count, index = pynvml.nvmlDeviceGetCount(), pynvml.nvmlDeviceGetIndex(card)
seen = {
    "cuda": {"total": total >> 20, "used": (total - free) >> 20},
    "first_version": {"total": first.total >> 20, "used": first.used >> 20},
    "pynvml": view(count, index, second.total >> 20, second.used >> 20, pids),
}
try:
    pynvml.nvmlDeviceGetHandleByPciBusId("0000:10:00.0")
except pynvml.NVMLError_NotFound:
    seen["other_card"] = "hidden"

# Importing these changes pynvml.
gpustat, nvitop = importlib.import_module("gpustat"), importlib.import_module("nvitop")
top = nvitop.Device.all()
seen["nvitop"] = view(
    len(top), top[0].index, top[0].memory_total() >> 20, top[0].memory_used() >> 20, list(top[0].processes())
)
stat = gpustat.new_query()
pids = [process["pid"] for process in stat[0].processes]
seen["gpustat"] = view(len(stat), stat[0].index, stat[0].memory_total, stat[0].memory_used, pids)
print(json.dumps(seen))
