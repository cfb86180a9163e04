// Loads the driver and NVML with the flags that it is given. It prints the results of some calls, and then how
// many of NVML's references to its own functions lead to another library, before and after those calls.
#include "client.h"
#include <link.h>

static int astray(struct link_map *nvml) {
  size_t tags[DT_NUM] = {0};
  int count = 0;
  for (ElfW(Dyn) *entry = nvml->l_ld; entry->d_tag; entry++)
    if (entry->d_tag < DT_NUM) tags[entry->d_tag] = entry->d_un.d_val;
  size_t tables[][2] = {{tags[DT_RELA], tags[DT_RELASZ]}, {tags[DT_JMPREL], tags[DT_PLTRELSZ]}};
  for (int i = 0; i < 2; i++)
    for (ElfW(Rela) *entry = (void *)tables[i][0]; (size_t)entry < tables[i][0] + tables[i][1]; entry++) {
      ElfW(Sym) *symbol = (ElfW(Sym) *)tags[DT_SYMTAB] + ELF64_R_SYM(entry->r_info);
      Dl_info target;
      if (strncmp((char *)tags[DT_STRTAB] + symbol->st_name, "nvml", 4)) continue;
      MUST(dladdr(*(void **)(nvml->l_addr + entry->r_offset), &target));
      count += target.dli_fbase != (void *)nvml->l_addr;
    }
  return count;
}

int main(int argc, char **argv) {
  int flags = RTLD_NOW | atoi(argv[1]);
  unsigned number;
  char name[96];
  MUST(dlopen("libcuda.so.1", flags) && (driver = dlopen("libnvidia-ml.so.1", flags)));
  int before = astray(driver);
  printf("%d ", CU(nvmlInit));
  printf("%d ", CU(nvmlDeviceGetCount, &number));
  printf("%d ", CU(nvmlDeviceGetName, NULL, name, sizeof name));
  printf("%d ", CU(nvmlShutdown));
  puts(((char *(*)(int))dlsym(driver, "nvmlErrorString"))(9));
  Dl_info unhooked;
  MUST(dladdr(dlsym(driver, "nvmlDeviceGetName"), &unhooked));
  printf("%d %d %d\n", before, astray(driver), !strstr(unhooked.dli_fname, "libnvidia-ml"));
}
