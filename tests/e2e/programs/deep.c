// A library that is linked to the driver, and a program that opens it with RTLD_DEEPBIND.
// deep LIBRARY: prints the error for 8 GiB, and then how many kernels of 20 ms ran in a second.
#include "client.h"
#include <time.h>

#ifdef LIBRARY
int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *), cuMemAlloc_v2(size_t *, size_t);

void run(void) {
  size_t block;
  MUST(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
  int error = cuMemAlloc_v2(&block, 8192 * MIB), count = 0;
  // These go through the C library's own dlsym, as a static CUDA runtime's do.
  start(0);
  struct timespec began, now;
  clock_gettime(CLOCK_MONOTONIC, &began);
  do {
    work(NULL, 20000), count++;
    MUST(!CU(cuCtxSynchronize));
    clock_gettime(CLOCK_MONOTONIC, &now);
  } while (now.tv_sec - began.tv_sec + (now.tv_nsec - began.tv_nsec) / 1e9 < 1);
  printf("%d %d\n", error, count);
}
#else
int main(int argc, char **argv) {
  void *library = dlopen(argv[1], RTLD_NOW | RTLD_DEEPBIND);
  MUST(library);
  if (argc == 2) return ((void (*)(void))dlsym(library, "run"))(), 0;
  // With more arguments, it names the file that the C library's dlsym finds each of them in.
  void *(*real)(void *, const char *) = dlsym(dlopen("libdl.so.2", RTLD_NOW), "dlsym");
  for (Dl_info found; argc > 2; argc--)
    MUST(dladdr(real(library, argv[argc - 1]), &found)), puts(strrchr(found.dli_fname, '/') + 1);
}
#endif
