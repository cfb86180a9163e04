// Lookups in a process that has no driver.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

int next_is_libc(void);

int main(void) {
  int next = next_is_libc();
  int (*other)(void) = dlsym(RTLD_DEFAULT, "cudnnGetVersion");
  int clean = !dlerror();
  int absent = !dlsym(RTLD_DEFAULT, "cuInit") && !dlsym(dlopen(NULL, RTLD_NOW), "cuMemAlloc_v2");
  int error = dlerror() != NULL;
  int shim = dlsym(RTLD_DEFAULT, "gpuslice_gated_launches") != NULL;
  printf("next=%d other=%d absent=%d error=%d clean=%d shim=%d\n", next, other(), absent, error, clean, shim);
}
