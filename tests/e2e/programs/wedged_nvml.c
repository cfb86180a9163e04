// An NVML whose start never returns, as when the kernel's driver is stuck.
#include <unistd.h>

int nvmlInit_v2(void) {
  for (;;) pause();
}
