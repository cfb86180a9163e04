// Another preloaded library that wraps a driver call by RTLD_NEXT, as a profiler does.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

int cuMemAlloc_v2(void *block, size_t bytes) {
  int code = ((int (*)())dlsym(RTLD_NEXT, "cuMemAlloc_v2"))(block, bytes);
  printf("wrapped %d\n", code);
  return code;
}
