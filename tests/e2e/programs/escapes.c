// escapes MODE: ordinary programs that the shim could lose sight of.
//   ungated   launches through a pointer that the shim never gave out, for ever
//   exporter  exports 512 MiB and ends, while a child keeps the descriptor until stdin closes
//   importer  the same, but the child is a new program that maps the memory and closes the descriptor
//   unmapped  passes pieces of 512 MiB to itself, keeps only the imports, and prints how many it got
//   again     the same, but keeps only a new descriptor of each import
//   thread    opens the driver on a thread that then ends, and holds a context
//   signals   blocks SIGUSR1 once work is queued, raises it, and prints that it is pending
#include "client.h"
#include <pthread.h>
#include <signal.h>

static void *open_driver(void *unused) { return start(0), NULL; }

static int export(void) {
  size_t handle;
  int descriptor, on_first_card[8] = {1, 1, 1, 0};
  MUST(!CU(cuMemCreate, &handle, 512 * MIB, on_first_card, 0l));
  MUST(!CU(cuMemExportToShareableHandle, &descriptor, handle, 1l, 0l));
  return descriptor;
}

int main(int argc, char **argv) {
  if (!strcmp(argv[1], "thread")) {
    pthread_t thread;
    MUST(!pthread_create(&thread, NULL, open_driver, NULL) && !pthread_join(thread, NULL));
    return say_and_wait("true"), 0;
  }
  start(0);
  if (!strcmp(argv[1], "ungated")) {
    int (*(*real)(void *, const char *))() = dlsym(dlopen("libdl.so.2", RTLD_NOW), "dlsym");
    size_t rounds = 300000, none = 0;
    for (;; CU(cuCtxSynchronize))
      MUST(!real(driver, "cuLaunchKernel")(burn, 1l, 1l, 1l, 1l, 1l, 1l, 0l, 0l, (void *[]){&rounds, &none, &none}, 0l));
  }
  if (!strcmp(argv[1], "signals")) {
    sigset_t set;
    work(NULL, 1000);
    sigemptyset(&set), sigaddset(&set, SIGUSR1), sigprocmask(SIG_BLOCK, &set, NULL);
    kill(getpid(), SIGUSR1), usleep(100000), sigpending(&set);
    return printf("%d\n", sigismember(&set, SIGUSR1)), 0;
  }
  if (!strcmp(argv[1], "unmapped") || !strcmp(argv[1], "again")) {
    size_t handle, import;
    int count, descriptor, on_first_card[8] = {1, 1, 1, 0};
    for (count = 0; count < 12 && !CU(cuMemCreate, &handle, 512 * MIB, on_first_card, 0l); count++) {
      MUST(!CU(cuMemExportToShareableHandle, &descriptor, handle, 1l, 0l));
      MUST(!CU(cuMemImportFromShareableHandle, &import, (long)descriptor, 1l));
      MUST(!close(descriptor) && !CU(cuMemRelease, handle));
      if (*argv[1] == 'a') MUST(!CU(cuMemExportToShareableHandle, &descriptor, import, 1l, 0l) && !CU(cuMemRelease, import));
    }
    return printf("%d\n", count), 0;
  }
  if (!strcmp(argv[1], "import")) {
    size_t handle, range;
    MUST(!CU(cuMemImportFromShareableHandle, &handle, 9l, 1l) && !CU(cuMemAddressReserve, &range, 512 * MIB, 0l, 0l, 0l));
    MUST(!CU(cuMemMap, range, 512 * MIB, 0l, handle, 0l) && !close(9));
    return say_and_wait("true"), 0;
  }
  dup2(export(), 9);
  if (fork()) _exit(0);
  if (!strcmp(argv[1], "importer")) execl(argv[0], argv[0], "import", NULL);
  execlp("sh", "sh", "-c", "echo true; exec cat", NULL);
}
