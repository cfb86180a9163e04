// start_cost LABEL: how much longer /bin/true takes with this process's preload than without, in alternating runs.
#define _GNU_SOURCE
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>

enum { PAIRS = 2001 };

static double micros_to_run(char **environment) {
  struct timespec began, ended;
  pid_t child;
  clock_gettime(CLOCK_MONOTONIC, &began);
  if (posix_spawn(&child, "/bin/true", NULL, NULL, (char *[]){"true", NULL}, environment)) exit(1);
  waitpid(child, NULL, 0);
  clock_gettime(CLOCK_MONOTONIC, &ended);
  return (ended.tv_sec - began.tv_sec) * 1e6 + (ended.tv_nsec - began.tv_nsec) / 1e3;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

int main(int argc, char **argv) {
  char *in_slice[3] = {0}, *bare[2] = {0};
  static double times[2][PAIRS];
  if (asprintf(&in_slice[0], "LD_PRELOAD=%s", getenv("LD_PRELOAD")) < 0) return 1;
  if (asprintf(&in_slice[1], "GPUSLICE_TENANT=%s", getenv("GPUSLICE_TENANT")) < 0) return 1;
  // Without this, the shim puts itself back into the child's environment.
  if (asprintf(&bare[0], "GPUSLICE_LEFT=%s", getenv("GPUSLICE_TENANT")) < 0) return 1;
  for (int pair = 0; pair < PAIRS; pair++)
    for (int form = 0; form < 2; form++) times[form][pair] = micros_to_run(form ? in_slice : bare);
  for (int form = 0; form < 2; form++) qsort(times[form], PAIRS, sizeof(double), ascending);
  printf("/bin/true: %.0f us bare, %.0f us with %s\n", times[0][PAIRS / 2], times[1][PAIRS / 2], argv[1]);
}
