// Works for a while, and prints the memory that it sees free.
#include "client.h"

int main(void) {
  start(0);
  for (int i = 0; i < 200; i++) work(NULL, 100);
  MUST(!CU(cuCtxSynchronize));
  printf("sees %zu MiB\n", free_mib());
}
