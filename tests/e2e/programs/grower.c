// grower: obeys each line of stdin, and answers with the driver's code, the card's MiB as it is shown, and the
// microseconds that the call took.
//   N        takes N MiB
//   nag N    starts two threads that ask for N MiB on the last card, for ever
//   free     frees all that it has taken
//   race N   takes and frees at random for N seconds. It fails if it is refused any of its first 256 MiB, and answers
//            with how many larger blocks it got in the place of the time
#include "client.h"
#include <pthread.h>
#include <time.h>

static size_t blocks[4096];
static int count;

static long micros(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000 + time.tv_nsec / 1000;
}

static int keep(size_t mib) {
  int code = CU(cuMemAlloc_v2, &blocks[count], mib * MIB);
  count += !code;
  return code;
}

static void free_all(void) {
  while (count) MUST(!CU(cuMemFree_v2, blocks[--count]));
}

static long race(long seconds) {
  long got = 0;
  srand(getpid());
  for (long end = micros() + seconds * 1000000; micros() < end; usleep(rand() % 1500000)) {
    MUST(!keep(256));
    for (int more = rand() % 4; more > 0; more--) got += !keep(512 + rand() % 1500);
    usleep(rand() % 300000);
    free_all();
  }
  return got;
}

static void *nag(void *mib) {
  void *own;
  int cards;
  MUST(!CU(cuDeviceGetCount, &cards) && !CU(cuDevicePrimaryCtxRetain, &own, cards - 1l) && !CU(cuCtxSetCurrent, own));
  for (;; usleep(100)) take((size_t)mib);
}

int main(void) {
  char line[99];
  start(0);
  while (fgets(line, sizeof line, stdin)) {
    long began = micros(), code = atoi(line) ? keep(atoi(line)) : 0, figure = micros() - began;
    size_t left, total;
    if (!strncmp(line, "free", 4)) free_all();
    for (int thread = 0; thread < 2 && !strncmp(line, "nag", 3); thread++)
      MUST(!pthread_create(&(pthread_t){0}, NULL, nag, (void *)atol(line + 3)));
    if (!strncmp(line, "race", 4)) figure = race(atoi(line + 4));
    MUST(!CU(cuMemGetInfo_v2, &left, &total));
    printf("[%ld, %zu, %ld]\n", code, total / MIB, figure);
    fflush(stdout);
  }
}
