// A library whose constructor starts CUDA, and a program that starts it too while that library is loading.
#include "client.h"
#include <pthread.h>

#ifdef LIBRARY
extern _Atomic int is_loading;

__attribute__((constructor)) static void on_load(void) {
  is_loading = 1, usleep(300000);
  start(0);
}
#else
_Atomic int is_loading;

static void *load(void *library) { return dlopen(library, RTLD_NOW); }

int main(int argc, char **argv) {
  pthread_t thread;
  void *library;
  int (*initialize)(unsigned) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuInit");
  alarm(20);
  // A refused call first, so that the next gets further before it needs the loader.
  MUST(initialize(1));
  MUST(!pthread_create(&thread, NULL, load, argv[1]));
  while (!is_loading) usleep(1000);
  MUST(!initialize(0) && !pthread_join(thread, &library) && library);
}
#endif
