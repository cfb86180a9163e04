// A static program, which no preload reaches. It takes 500 MiB and waits.
// It never makes a context current: a library in a static program has no thread-local storage.
#include "client.h"

int main(void) {
  size_t handle;
  int on_first_card[8] = {1, 0, 1, 0};
  MUST(driver = dlopen("libcuda.so.1", RTLD_NOW));
  MUST(!CU(cuInit, 0l) && !CU(cuDevicePrimaryCtxRetain, &context, 0l));
  MUST(!CU(cuMemCreate, &handle, 500 * MIB, on_first_card, 0l));
  say_and_wait("true");
}
