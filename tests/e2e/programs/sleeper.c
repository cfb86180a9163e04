// For each line of stdin, makes one call that has no hook, by the route that the line names.
// All routes are taken before cuInit, as the CUDA runtime does.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

typedef struct { char bytes[64]; } IpcHandle;
int cuInit(), cuDevicePrimaryCtxRetain(), cuCtxSetCurrent(), cuGetProcAddress_v2(), cuDeviceGetCount(), cuMemAlloc_v2();
int cuDeviceGetName(), cuIpcGetMemHandle(), cuMulticastCreate(), cuIpcOpenMemHandle_v2(size_t *, IpcHandle, unsigned);

int main(void) {
  int (*by_procedure)(), (*by_name)() = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuDeviceGet"), answer;
  size_t context, block;
  char line[99], name[99];
  IpcHandle handle;
  if (cuGetProcAddress_v2("cuDeviceGetAttribute", &by_procedure, 12000, 0l, NULL) || cuInit(0)) return 1;
  if (cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) || cuMemAlloc_v2(&block, 4l << 20)) return 1;
  setlinebuf(stdout), puts("0");
  while (scanf("%98s", line) == 1) {
    int code = !strcmp(line, "linked")      ? cuDeviceGetName(name, 99, 0) || !strstr(name, "T4")
               : !strcmp(line, "dlsym")     ? by_name(&answer, 0)
               : !strcmp(line, "procedure") ? by_procedure(&answer, 10, 0) || answer != 32
               : !strcmp(line, "multicast") ? cuMulticastCreate(&block, NULL)
               // The handle is passed on the stack.
               : cuIpcGetMemHandle(&handle, block) || cuIpcOpenMemHandle_v2(&block, handle, 1);
    printf("%d\n", code);
  }
}
