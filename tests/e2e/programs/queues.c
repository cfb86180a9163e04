// queues MODE: tries to get 100 kernels of 20 ms into the queue, and prints how many it had launched
// after half a second. Other modes print a count of their own:
//   pair        steps of two dependent kernels, in the 3 s after the first
//   delay       of 40 kernels that spin until the launches behind them are made, those that waited over 400 ms
//   huge        kernels of 300 ms launched in 4 s
//   seconds     kernels of 4 s launched in 5 s
//   copies      copies of 1 ms made in 2 s
//   fresh       kernels of 100 us run in 2 s, each from a module of its own
//   contexts    contexts in 3 s that are destroyed while a kernel of 200 ms runs
//   persistent  nothing: it starts a kernel of 200 s, and then a few short ones
#include "client.h"
#include <pthread.h>
#include <signal.h>
#include <time.h>

static _Atomic int count;
static void report(int number) { dprintf(1, "%d\n", count), _exit(0); }
static void nothing(void *unused) {}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static void *new_stream(void) {
  void *stream;
  MUST(!CU(cuStreamCreate, &stream, 1l));
  return stream;
}

static void *green_stream(void) {
  void *green, *stream;
  MUST(!CU(cuGreenCtxCreate, &green, 1l, 0l, 1l) && !CU(cuGreenCtxStreamCreate, &stream, green, 1l, 0l));
  return stream;
}

static void *kernel(const char *name) {
  void *module, *function;
  MUST(!CU(cuModuleLoadData, &module, "image") && !CU(cuModuleGetFunction, &function, module, name));
  return function;
}

static void pairs(size_t flag) {
  void *await_flag = kernel("await_flag"), *set_flag = kernel("set_flag"), *first = new_stream(), *second = new_stream();
  for (;; count++) {
    if (count == 1) alarm(3);
    MUST(!CU(cuMemsetD32_v2, flag, 0l, 1l) && !CU(cuCtxSynchronize));
    launch(await_flag, first, (void *[]){&flag});
    for (int i = 0; i < 8; i++) work(first, 200);
    launch(set_flag, second, (void *[]){&flag});
    MUST(!CU(cuCtxSynchronize));
  }
}

// As XLA's autotuner times a candidate.
static void delays(void *stream) {
  volatile unsigned *flag;
  void *await_flag = kernel("await_flag"), *event;
  MUST(!CU(cuMemHostAlloc, &flag, 4l, 2l) && !CU(cuEventCreate, &event, 0l));
  for (int round = 0; round < 40; round++) {
    *flag = 0;
    launch(await_flag, stream, (void *[]){&flag});
    double began = now();
    MUST(!CU(cuEventRecord, event, stream));
    for (int i = 0; i < 12; i++) work(stream, 1000 + 500 * (round / 10));
    count += now() - began > 0.4;
    *flag = 1;
    MUST(!CU(cuStreamSynchronize, stream));
  }
  report(0);
}

static void *one_at_a_time(void *unused) {
  MUST(!CU(cuCtxSetCurrent, context));
  for (void *stream = new_stream();; CU(cuStreamSynchronize, stream)) work(stream, 20000), count++;
}

int main(int argc, char **argv) {
  size_t flag;
  start(0);
  void *stream = !strcmp(argv[1], "green") ? green_stream() : new_stream();
  MUST(!CU(cuMemAlloc_v2, &flag, 4l));
  signal(SIGALRM, report);
  if (!strcmp(argv[1], "pair")) pairs(flag);
  if (!strcmp(argv[1], "delay")) delays(stream);
  if (!strcmp(argv[1], "huge")) {
    puts("0"), fflush(stdout), getchar();
    for (alarm(4);; count++) work(stream, 300000);
  }
  if (!strcmp(argv[1], "seconds")) {
    void *tiny = kernel("tiny");
    // Known kernels, so that only their arguments give them away.
    for (int i = 0; i < 100; i++) launch(tiny, stream, NULL), work(stream, 5);
    MUST(!CU(cuCtxSynchronize));
    for (alarm(5);; count++) launch(tiny, stream, NULL), work(stream, 4000000);
  }
  if (!strcmp(argv[1], "copies")) {
    size_t block;
    MUST(!CU(cuMemAlloc_v2, &block, 1000000000l));
    // Onto itself, which takes the simulated card its full time and the host none.
    for (alarm(2);; count++) MUST(!CU(cuMemcpyDtoDAsync_v2, block, block, 1000000000l, stream));
  }
  if (!strcmp(argv[1], "fresh"))
    for (alarm(2);; count++) {
      load_burn(), work(stream, 100);
      MUST(!CU(cuStreamSynchronize, stream));
    }
  if (!strcmp(argv[1], "contexts"))
    for (alarm(3);; count++) {
      MUST(!CU(cuCtxCreate_v2, &context, 0l, 0l));
      load_burn(), work(NULL, 200000);
      MUST(!CU(cuCtxDestroy_v2, context));
    }
  if (!strcmp(argv[1], "persistent")) {
    work(stream, 200000000);
    // Work on another stream must still get through, once the gate has long been shut.
    void *other = new_stream();
    for (sleep(1); count < 3; count++) work(other, 100);
    say_and_wait("launched");
    _exit(0);
  }
  if (!strcmp(argv[1], "threads")) {
    pthread_t thread;
    for (int i = 0; i < 100; i++) MUST(!pthread_create(&thread, NULL, one_at_a_time, NULL));
    usleep(500000);
    report(0);
  }
  if (!strcmp(argv[1], "parked")) MUST(!CU(cuStreamWaitValue32_v2, new_stream(), flag, 1l, 0l));
  if (!strcmp(argv[1], "warm"))
    for (int i = 0; i < 2000; i++) work(stream, 5);
  for (ualarm(500000, 0); count < 100; count++) {
    if (!strcmp(argv[1], "streams") || !strcmp(argv[1], "churn")) stream = new_stream();
    work(stream, 20000);
    if (!strcmp(argv[1], "churn")) MUST(!CU(cuStreamDestroy_v2, stream));
    if (!strcmp(argv[1], "callbacks")) MUST(!CU(cuLaunchHostFunc, stream, nothing, NULL));
  }
  report(0);
}
