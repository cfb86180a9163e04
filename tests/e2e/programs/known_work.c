// known_work MODE: does 400 ms of work on the card in one way, and then says "done" and waits. Except:
//   timings   prints the microseconds that its own events show for the middle one of 15 kernels of 20 ms
//   waits     runs a kernel that waits for a later one on another stream, and says "done"
#include "client.h"

static void *new_stream(void) {
  void *stream;
  MUST(!CU(cuStreamCreate, &stream, 1l));
  return stream;
}

static int ascending(const void *a, const void *b) { return *(const float *)a > *(const float *)b ? 1 : -1; }

static void timings(void *stream) {
  void *start, *end, *untimed;
  float millis[15];
  MUST(!CU(cuEventCreate, &start, 0l) && !CU(cuEventCreate, &end, 0l) && !CU(cuEventCreate, &untimed, 2l));
  // An event that is never read must not turn all later starts into ends.
  MUST(!CU(cuEventRecord, start, stream));
  for (int i = 0; i < 15; i++) {
    MUST(!CU(cuEventRecord, untimed, stream) && !CU(cuEventRecord, start, stream));
    work(stream, 20000);
    MUST(!CU(cuEventRecord, end, stream) && !CU(cuEventSynchronize, end));
    MUST(!CU(cuEventElapsedTime, &millis[i], start, end));
  }
  qsort(millis, 15, sizeof *millis, ascending);
  printf("%.0f\n", millis[7] * 1000);
}

static void waits(void *first) {
  void *module, *await_flag, *set_flag;
  size_t flag;
  MUST(!CU(cuModuleLoadData, &module, "image") && !CU(cuModuleGetFunction, &await_flag, module, "await_flag"));
  MUST(!CU(cuModuleGetFunction, &set_flag, module, "set_flag") && !CU(cuMemAlloc_v2, &flag, 4l));
  MUST(!CU(cuMemsetD32_v2, flag, 0l, 1l) && !CU(cuCtxSynchronize));
  launch(await_flag, first, (void *[]){&flag});
  launch(set_flag, new_stream(), (void *[]){&flag});
}

static void replays(void *stream) {
  void *graph, *replay;
  MUST(!CU(cuStreamBeginCapture_v2, stream, 0l));
  for (int i = 0; i < 100; i++) work(stream, 100);
  MUST(!CU(cuStreamEndCapture, stream, &graph) && !CU(cuGraphInstantiateWithFlags, &replay, graph, 0l));
  for (int i = 0; i < 40; i++) MUST(!CU(cuGraphLaunch, replay, stream));
}

int main(int argc, char **argv) {
  const char *mode = argv[1];
  start(0);
  void *stream = new_stream(), *streams[40] = {stream};
  int count = !strcmp(mode, "streams") ? 4 : !strcmp(mode, "forty") ? 40 : 1;
  for (int i = 1; i < count; i++) streams[i] = new_stream();
  if (!strcmp(mode, "timings")) return timings(stream), 0;
  if (!strcmp(mode, "waits")) waits(stream);
  if (!strcmp(mode, "graph")) replays(stream);
  if (!strcmp(mode, "long"))
    for (int i = 0; i < 20; i++) work(stream, 20000);
  if (!strcmp(mode, "streams") || !strcmp(mode, "forty"))
    for (int i = 0; i < 800; i++) work(streams[i % count], 500);
  if (!strcmp(mode, "default"))
    for (int i = 0; i < 2000; i++) work((void *)(1l + i / 1000), 200);
  if (!strcmp(mode, "pauses"))
    for (int i = 0; i < 2000; i++) work(stream, 20), work(stream, 180), usleep(400);
  MUST(!CU(cuCtxSynchronize));
  say_and_wait("done");
}
