// Just enough of the driver for the test programs, so that they need no header of NVIDIA's.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIB (1ul << 20)
#define MUST(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))
// Every argument is passed as a whole word.
#define CU(name, ...) ((int (*)())dlsym(driver, #name))(__VA_ARGS__)

static void *driver, *context, *burn;

static inline void load_burn(void) {
  void *module;
  // The simulator reads no more of a kernel than this.
  MUST(!CU(cuModuleLoadData, &module, ".entry burn(.param .u32 rounds, .param .u64 total, .param .u64 mirror)"));
  MUST(!CU(cuModuleGetFunction, &burn, module, "burn"));
}

static inline void start(int flags) {
  MUST(driver = dlopen("libcuda.so.1", RTLD_NOW | flags));
  MUST(!CU(cuInit, 0l) && !CU(cuDevicePrimaryCtxRetain, &context, 0l) && !CU(cuCtxSetCurrent, context));
  load_burn();
}

static inline int take(size_t mib) {
  size_t block;
  return CU(cuMemAlloc_v2, &block, mib * MIB);
}

static inline size_t free_mib(void) {
  size_t left, total;
  MUST(!CU(cuMemGetInfo_v2, &left, &total));
  return left / MIB;
}

static inline void launch(void *function, void *stream, void **arguments) {
  MUST(!CU(cuLaunchKernel, function, 1l, 1l, 1l, 1l, 1l, 1l, 0l, stream, arguments, NULL));
}

static inline void work(void *stream, unsigned micros) {
  unsigned rounds = micros * 15;
  size_t none = 0;
  launch(burn, stream, (void *[]){&rounds, &none, &none});
}

static inline void say_and_wait(const char *line) {
  puts(line);
  fflush(stdout);
  while (getchar() != EOF) {}
}
