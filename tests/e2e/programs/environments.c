// environments MODE: starts programs in ways that a preloaded library easily breaks.
//   race    three threads start programs while a fourth adds variables, none of which may be lost
//   vfork   starts 200 programs with a large environment on a small stack, and prints the KiB that it grew by
#include "client.h"
#include <pthread.h>
#include <sched.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

static char *const shell[] = {"sh", "-c", "[ -n \"$GPUSLICE_TENANT\" ] && [ \"$V4999\" = x ]", NULL};
static char *large[5001];
static _Atomic int is_done;

static void *start_programs(void *way) {
  while (!is_done) {
    pid_t child;
    // Either may fail while the list is replaced, as it does without the shim.
    if (way) (void)!system(":");
    else if (!posix_spawn(&child, "/nothing", NULL, NULL, shell, environ)) waitpid(child, NULL, 0);
  }
  return NULL;
}

static void race(void) {
  pthread_t threads[3];
  for (long i = 0; i < 3; i++) MUST(!pthread_create(&threads[i], NULL, start_programs, (void *)i));
  for (int i = 0; i < 4000; i++) {
    char name[16];
    sprintf(name, "V%d", i);
    // What follows the list makes it move, and what is freed is soon written over.
    MUST(!setenv(name, "x", 1));
    memset(malloc(8 * i + 200), 0x41, 8 * i + 200);
    // The shim then has to put it back.
    if (i % 50 == 0) unsetenv("LD_PRELOAD");
  }
  is_done = 1;
  for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
  for (int i = 0; i < 4000; i++) {
    char name[16];
    sprintf(name, "V%d", i);
    MUST(getenv(name));
  }
}

static long size_kib(void) {
  long pages;
  FILE *file = fopen("/proc/self/statm", "r");
  MUST(fscanf(file, "%ld", &pages) == 1);
  fclose(file);
  return pages * getpagesize() / 1024;
}

static int become_shell(void *unused) { return execve("/bin/sh", shell, large); }

static void start_on_small_stack(void) {
  // The child dies if it goes past 8 KiB.
  static char *stack;
  int status;
  if (!stack) stack = mmap(NULL, 1 << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + (1 << 19);
  MUST(!mprotect(stack, 8192, PROT_READ | PROT_WRITE));
  pid_t child = clone(become_shell, stack + 8192, CLONE_VM | CLONE_VFORK | SIGCHLD, NULL);
  MUST(waitpid(child, &status, 0) == child && status == 0);
}

int main(int argc, char **argv) {
  if (!strcmp(argv[1], "race")) return race(), 0;
  for (int i = 0; i < 5000; i++) MUST(asprintf(&large[i], "V%d=x", i) > 0);
  start_on_small_stack();
  long before = size_kib();
  for (int i = 0; i < 200; i++) start_on_small_stack();
  printf("%ld\n", size_kib() - before);
}
