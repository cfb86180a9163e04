// cards: for each line of stdin, a line for each card: its name, and the MiB that NVML and CUDA call free.
// An error of NVML's is shown as its negative. A line with a number first takes so many MiB.
#include "client.h"

#define NVML(name, ...) ((int (*)())dlsym(nvml, #name))(__VA_ARGS__)

int main(void) {
  void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW), *card;
  char line[99], name[99];
  int count;
  start(0);
  MUST(!NVML(nvmlInit_v2) && !CU(cuDeviceGetCount, &count));
  while (fgets(line, sizeof line, stdin)) {
    if (atoi(line)) take(atoi(line));
    for (long index = 0; index < count; index++) {
      long memory[3];
      int error = NVML(nvmlDeviceGetHandleByIndex_v2, index, &card) ?: NVML(nvmlDeviceGetMemoryInfo, card, memory);
      MUST(!CU(cuDeviceGetName, name, sizeof name, index));
      printf("%s: %ld %zu\n", name, error ? -error : memory[1] >> 20, free_mib());
    }
    fflush(stdout);
  }
}
