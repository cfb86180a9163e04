"""rank DEVICE FOLDER COUNT: makes a context, waits until COUNT ranks have one, and prints how many cards it sees."""

import ctypes
import os
import sys
import time
from pathlib import Path

cuda = ctypes.CDLL("libcuda.so.1")
device, folder, ranks = int(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
context, cards = ctypes.c_void_p(), ctypes.c_int()
failure = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(cards))
failure = failure or cuda.cuCtxCreate_v2(ctypes.byref(context), 0, device)
if failure:
    sys.exit(f"CUDA error {failure}")
(folder / str(os.getpid())).touch()
while len(list(folder.iterdir())) < ranks:
    time.sleep(0.05)
os.write(1, b"%d\n" % cards.value)
