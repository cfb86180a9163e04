// A library that wraps a libc function by RTLD_NEXT, and has a name of its own that starts with "cu".
#define _GNU_SOURCE
#include <dlfcn.h>

int getpagesize(void) { return -1; }
int cudnnGetVersion(void) { return 7; }

// Resolved from the shim's place in the search order, this would find the function above.
int next_is_libc(void) {
  int (*volatile next)(void) = dlsym(RTLD_NEXT, "getpagesize");
  return next && next() > 0;
}
