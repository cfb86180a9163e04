// For each burst of the first real-time signal, prints how many came. It ends after two bursts.
#include <signal.h>
#include <stdio.h>

int main(void) {
  sigset_t awaited;
  sigemptyset(&awaited);
  sigaddset(&awaited, SIGRTMIN);
  sigprocmask(SIG_BLOCK, &awaited, NULL);
  setlinebuf(stdout);
  puts("in");
  for (int burst = 0; burst < 2; burst++) {
    int count = sigwaitinfo(&awaited, NULL) > 0;
    while (sigtimedwait(&awaited, NULL, &(struct timespec){.tv_nsec = 500000000}) > 0) count++;
    printf("%d\n", count);
  }
}
