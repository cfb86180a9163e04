// manners MODE: programs that a careless shim would disturb.
//   stream, context, thread   ends that in the midst of a capture, says so, and waits
//   correct                   makes only calls that succeed
//   host                      prints NCCL's name for the host, then a child's, by each way to start one
//   count                     prints the result of NVML's old call for the number of cards, and the number
#include "client.h"
#include <pthread.h>

static void *capture_on_own_stream(void *unused) {
  MUST(!CU(cuCtxSetCurrent, context) && !CU(cuStreamBeginCapture_v2, 2l, 2l));
  return NULL;
}

static void abandon_capture(const char *what) {
  void *stream, *other;
  pthread_t thread;
  if (!strcmp(what, "thread")) {
    MUST(!pthread_create(&thread, NULL, capture_on_own_stream, NULL) && !pthread_join(thread, NULL));
    return;
  }
  if (!strcmp(what, "context")) MUST(!CU(cuCtxCreate_v2, &other, 0l, 0l));
  MUST(!CU(cuStreamCreate, &stream, 1l) && !CU(cuStreamBeginCapture_v2, stream, 2l));
  MUST(!strcmp(what, "context") ? !CU(cuCtxDestroy_v2, other) : !CU(cuStreamDestroy_v2, stream));
}

static void correct(void) {
  void *library, *kernel;
  size_t block, number = 1;
  const char *code = ".entry scale(.param .u64 count)";
  MUST(!CU(cuLibraryLoadData, &library, code, NULL, NULL, 0l, NULL, NULL, 0l));
  MUST(!CU(cuLibraryGetKernel, &kernel, library, "scale") && !CU(cuMemAlloc_v2, &block, 8l));
  launch(kernel, NULL, (void *[]){&number});
  work(NULL, 10);
  MUST(!CU(cuMemcpyAsync, block, &number, 8l, NULL) && !CU(cuCtxSynchronize));
}

static void host(void) {
  puts(getenv("NCCL_HOSTID") ?: "none"), fflush(stdout);
  (void)!system("printenv NCCL_HOSTID || echo none");
  execlp("sh", "sh", "-c", "echo ${NCCL_HOSTID:-none}", NULL);
}

static void count(void) {
  unsigned cards = 0;
  MUST((driver = dlopen("libnvidia-ml.so.1", RTLD_NOW)) && !CU(nvmlInit));
  int result = CU(nvmlDeviceGetCount, &cards);
  printf("%d %u\n", result, cards);
}

int main(int argc, char **argv) {
  if (!strcmp(argv[1], "count")) return count(), 0;
  start(0);
  if (!strcmp(argv[1], "correct")) correct();
  else if (!strcmp(argv[1], "host")) host();
  else abandon_capture(argv[1]), say_and_wait("abandoned");
}
