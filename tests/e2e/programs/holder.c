// holder HOW MIB: takes memory and waits. HOW is "global", "past" the shim, or "half" past it.
// With one more argument, its main thread ends.
#include "client.h"
#include <pthread.h>

static void *wait_alone(void *unused) { say_and_wait("true"), exit(0); }

int main(int argc, char **argv) {
  size_t block, bytes = atol(argv[2]) * MIB;
  if (!strcmp(argv[1], "global")) {
    start(RTLD_GLOBAL);
    ((int (*)())dlsym(RTLD_DEFAULT, "cuMemAlloc_v2"))(&block, bytes);
    return 0;
  }
  int (*(*real)(void *, const char *))() = dlsym(dlopen("libdl.so.2", RTLD_NOW), "dlsym");
  if (!strcmp(argv[1], "half")) start(0);
  MUST(driver = dlopen("libcuda.so.1", RTLD_NOW));
  MUST(!real(driver, "cuInit")(0l) && !real(driver, "cuDevicePrimaryCtxRetain")(&context, 0l));
  MUST(!real(driver, "cuCtxSetCurrent")(context) && !real(driver, "cuMemAlloc_v2")(&block, bytes));
  if (argc > 3) pthread_create(&(pthread_t){0}, NULL, wait_alone, NULL), pthread_exit(NULL);
  wait_alone(NULL);
}
