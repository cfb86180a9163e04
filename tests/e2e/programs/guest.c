// guest MODE: things that honest programs do, in a slice of 1 GiB on a simulated T4. Prints "ok".
#include "client.h"
#include <pthread.h>
#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>

enum { FREE_AT_START = 1024 - 106 };
static char **arguments;

static void *churn(void *unused) {
  MUST(!CU(cuCtxSetCurrent, context));
  for (size_t block;;) {
    MUST(!CU(cuMemAlloc_v2, &block, 4 * MIB));
    work(NULL, 20);
    MUST(!CU(cuMemFree_v2, block));
  }
}

static void reap(int count) {
  for (int status; count--;) MUST(wait(&status) > 0 && status == 0);
}

static void fork_while_threads_are_inside(void) {
  pthread_t thread;
  start(0);
  for (int i = 0; i < 3; i++) pthread_create(&thread, NULL, churn, NULL);
  for (int i = 0; i < 100; i++) {
    if (!fork()) exit(!CU(cuInit, 0l) || !take(1));
    reap(1);
  }
}

static void forked_workers_start_together(void) {
  MUST(dlopen("libcuda.so.1", RTLD_NOW));
  for (int i = 0; i < 6; i++)
    if (!fork()) start(0), MUST(!take(50)), exit(0);
  reap(6);
}

static void exec_drops_the_charge(void) {
  start(0);
  MUST(!take(800));
  if (!arguments[2]) execv(arguments[0], (char *[]){arguments[0], arguments[1], "again", NULL});
}

static void dlclose_and_open_again(void) {
  start(0);
  work(NULL, 100);
  MUST(!dlclose(driver) && !dlclose(dlopen(strrchr(getenv("LD_PRELOAD"), ':') + 1, RTLD_NOW)));
  start(0);
  work(NULL, 100);
  MUST(take(1000) == 2);
}

static pthread_t first_thread;
static void on_alarm(int number) {
  if (!pthread_equal(pthread_self(), first_thread)) _exit(3);
}

static void signals_interrupt_every_wait(void) {
  sigset_t alarm;
  sigemptyset(&alarm), sigaddset(&alarm, SIGALRM);
  start(0);
  // The simulator's own thread starts with the signal blocked, and the shim's with it open.
  sigprocmask(SIG_BLOCK, &alarm, NULL);
  int (*(*real)(void *, const char *))() = dlsym(dlopen("libdl.so.2", RTLD_NOW), "dlsym");
  size_t block;
  MUST(!CU(cuMemAlloc_v2, &block, 8l) && !real(driver, "cuMemsetD8_v2")(block, 0l, 8l));
  sigprocmask(SIG_UNBLOCK, &alarm, NULL);
  first_thread = pthread_self();
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm}, NULL);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 300}, {0, 300}}, NULL);
  for (int i = 0; i < 200; i++) work(NULL, 500);
  // A signal that this thread blocks must stay pending, not go to the shim's thread.
  sigprocmask(SIG_BLOCK, &alarm, NULL);
  MUST(!CU(cuCtxSynchronize) && !usleep(20000));
}

static void leave(int number) { puts("ok"), exit(0); }

static void exit_from_a_signal_at_the_gate(void) {
  start(0);
  signal(SIGALRM, leave);
  ualarm(300000, 0);
  for (;;) work(NULL, 20000);
}

static void every_descriptor_is_closed(void) {
  start(0);
  MUST(!take(500));
  for (int descriptor = 3; descriptor < 1024; descriptor++) close(descriptor);
  for (int i = 0; i < 100; i++) work(NULL, 500);
  char command[4200];
  snprintf(command, sizeof command, "%s sibling_sees_the_charge >/dev/null", arguments[0]);
  MUST(!system(command));
}

static void sibling_sees_the_charge(void) {
  start(0);
  MUST(free_mib() == FREE_AT_START - 606);
}

static void the_environment_is_cleared_first(void) {
  clearenv();
  start(0);
  MUST(free_mib() == FREE_AT_START && take(1000) == 2 && !getenv("CUDA_VISIBLE_DEVICES"));
}

static void a_daemon_writes_its_title(void) {
  if (fork()) _exit(0);
  for (char **entry = environ; *entry; entry++) memset(*entry, ' ', strlen(*entry));
  sleep(2);
  start(0);
  MUST(free_mib() == FREE_AT_START);
}

static void a_pool_request_behind_a_waiting_stream_is_refused(void) {
  size_t flag, block;
  void *stream;
  start(0);
  MUST(!CU(cuMemAlloc_v2, &flag, 4l) && !CU(cuStreamCreate, &stream, 1l));
  MUST(!CU(cuStreamWaitValue32_v2, stream, flag, 1l, 0l));
  MUST(CU(cuMemAllocAsync, &block, 2000 * MIB, stream) == 2 && CU(cuMemAllocAsync, &block, 1000 * MIB, stream) == 2);
}

static void only_the_first_refusal_is_told(void) {
  start(0);
  MUST(take(1000) == 2 && take(2000) == 2 && !take(900));
}

static void *synchronize_for_ever(void *unused) {
  for (MUST(!CU(cuCtxSetCurrent, context));;) CU(cuCtxSynchronize);
}

static void a_graph_is_refused_whoever_charges_it(void) {
  void *stream, *graph;
  size_t block;
  pthread_t thread;
  start(0);
  MUST(!CU(cuStreamCreate, &stream, 1l) && !CU(cuStreamBeginCapture_v2, stream, 0l));
  MUST(!CU(cuMemAllocAsync, &block, 3000 * MIB, stream) && !CU(cuStreamEndCapture, stream, &graph));
  MUST(!CU(cuGraphInstantiateWithFlags, &graph, graph, 0l));
  pthread_create(&thread, NULL, synchronize_for_ever, NULL);
  for (int i = 0; i < 10000; i++) MUST(CU(cuGraphLaunch, graph, stream) == 2);
}

static void *look_up(void *unused) {
  void *found = NULL, *again;
  MUST(!CU(cuGetProcAddress, "cuMemAlloc", &found, 11030l, 0l));
  for (int i = 0; i < 200; i++) {
    MUST(!CU(cuGetProcAddress, "cuMemAlloc", &again, 11030l, 0l) && again == found);
    MUST(dlsym(driver, "cuMemAlloc_v2") == found && dlsym(RTLD_DEFAULT, "cuMemAlloc_v2") == found);
  }
  return found;
}

static void concurrent_lookups_agree(void) {
  pthread_t threads[8];
  MUST(driver = dlopen("libcuda.so.1", RTLD_NOW));
  for (int i = 0; i < 8; i++) pthread_create(&threads[i], NULL, look_up, NULL);
  for (int i = 0; i < 8; i++) {
    void *found;
    MUST(!pthread_join(threads[i], &found) && found == look_up(NULL));
  }
}

static void a_forked_burner_takes_nine_tenths(void) {
  if (fork()) return reap(1);
  start(0);
  size_t most = free_mib() * 9 / 10;
  MUST(most / 256 >= 3 && !take(256) && !take(256) && !take((most - 512) / 256 * 256));
  for (int i = 0; i < 20; i++) work(NULL, 500);
  exit(CU(cuCtxSynchronize));
}

#define MODE(name) if (!strcmp(argv[1], #name)) return name(), puts("ok"), fflush(stdout), 0

int main(int argc, char **argv) {
  arguments = argv;
  MODE(fork_while_threads_are_inside);
  MODE(forked_workers_start_together);
  MODE(exec_drops_the_charge);
  MODE(dlclose_and_open_again);
  MODE(signals_interrupt_every_wait);
  MODE(exit_from_a_signal_at_the_gate);
  MODE(every_descriptor_is_closed);
  MODE(sibling_sees_the_charge);
  MODE(the_environment_is_cleared_first);
  MODE(a_daemon_writes_its_title);
  MODE(a_pool_request_behind_a_waiting_stream_is_refused);
  MODE(only_the_first_refusal_is_told);
  MODE(a_graph_is_refused_whoever_charges_it);
  MODE(concurrent_lookups_agree);
  MODE(a_forked_burner_takes_nine_tenths);
  return 2;
}
