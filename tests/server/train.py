"""A user's CUDA program. It prints its card's MiB, and with `hold` stays until it is ended."""

import ctypes
import sys
import time

cuda = ctypes.CDLL("libcuda.so.1")
context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
failure = cuda.cuInit(0) or cuda.cuCtxCreate_v2(ctypes.byref(context), 0, 0)
failure = failure or cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
if failure:
    sys.exit(f"CUDA error {failure}")
print(total.value >> 20, flush=True)
if "hold" in sys.argv:
    time.sleep(600)
