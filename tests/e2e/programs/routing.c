// For each "name version" on stdin, asks in every way and prints whose symbol the answer is.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

typedef int LookUp(const char *, void **, int, unsigned long, int *);

static const char *show(void *found) {
  Dl_info info;
  if (!found || found == (void *)1) return printf("%s -\n", found ? "untouched" : "null"), NULL;
  if (!dladdr(found, &info) || info.dli_saddr != found) return puts("unexported -"), NULL;
  printf("%s %s\n", strstr(info.dli_fname, "libcuda.so") ? "driver" : "shim", info.dli_sname);
  return info.dli_sname;
}

int main(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver) return 1;
  LookUp *forms[3] = {dlsym(driver, "cuGetProcAddress"), dlsym(driver, "cuGetProcAddress_v2")};
  forms[1]("cuGetProcAddress", (void **)&forms[2], 12000, 0, NULL);
  char name[200];
  for (int version; scanf("%199s %d", name, &version) == 2;)
    for (int form = 0; form < 3; form++)
      for (int flags = 0; flags < 3; flags++) {
        void *found = (void *)1;
        int status = -1, code = forms[form](name, &found, version, flags, &status);
        printf("%s %d form %d flags %d: code %d status %d ", name, version, form, flags, code, status);
        const char *symbol = show(found);
        if (symbol) printf("by dlsym: "), show(dlsym(driver, symbol));
      }
}
