// A driver that does nothing, and with -DCLIENT a program that times launches into it.
// Batches through the shim and past it alternate in one process, and the medians are compared.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

typedef unsigned U;
typedef int Launch(void *, U, U, U, U, U, U, U, void *, void **, void **);
Launch cuLaunchKernel;
int cuInit(U flags);

#ifndef CLIENT
int cuInit(U flags) { return 0; }
int cuDeviceGetCount(int *count) { return *count = 0; }
int cuLaunchKernel(void *f, U a, U b, U c, U d, U e, U g, U h, void *s, void **p, void **x) { return 0; }
#else
enum { PAIRS = 201, BATCH = 100000 };

static double nanos_per_launch(Launch *volatile launch) {
  struct timespec began, ended;
  clock_gettime(CLOCK_MONOTONIC, &began);
  for (int i = 0; i < BATCH; i++)
    if (launch(0, 1, 1, 1, 32, 1, 1, 0, 0, 0, 0)) exit(1);
  clock_gettime(CLOCK_MONOTONIC, &ended);
  return ((ended.tv_sec - began.tv_sec) * 1e9 + ended.tv_nsec - began.tv_nsec) / BATCH;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

int main(int argc, char **argv) {
  void *(*real_dlsym)(void *, const char *) = dlsym(dlopen("libdl.so.2", RTLD_NOW), "dlsym");
  Launch *forms[] = {real_dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuLaunchKernel"), cuLaunchKernel};
  static double times[2][PAIRS];
  if (cuInit(0) || forms[0] == forms[1]) return puts("the shim is not in the way"), 1;
  for (int pair = 0; pair < PAIRS; pair++)
    for (int form = 0; form < 2; form++) times[form][pair] = nanos_per_launch(forms[form]);
  for (int form = 0; form < 2; form++) qsort(times[form], PAIRS, sizeof(double), ascending);
  printf("a %s tenant's launch into a driver that does nothing: %.1f ns bare, %.1f ns through the shim\n",
         argv[1], times[0][PAIRS / 2], times[1][PAIRS / 2]);
}
#endif
