// starter HOW PROGRAM A B C: starts a program with an environment that has only the simulator's path, and waits.
// HOW names one of the C library's ways. "kernel" is the bare system call, which the shim cannot see.
#define _GNU_SOURCE
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define IS(name) (!strcmp(argv[1], name))

int main(int argc, char **argv) {
  static char *environment[3000], line[4096];
  char **words = argv + 2, *program = words[0];
  pid_t child;
  if (asprintf(&environment[0], "LD_LIBRARY_PATH=%s", getenv("LD_LIBRARY_PATH")) < 0) return 1;
  snprintf(line, sizeof line, "%s %s %s %s", program, words[1], words[2], words[3]);
  clearenv();
  putenv(environment[0]);
  if (IS("large")) for (int at = 1; at < 2999; at++) environment[at] = "FILLER=1";
  if (IS("kernel")) syscall(SYS_execve, program, words, environment);
  if (IS("execve") || IS("large")) execve(program, words, environment);
  if (IS("execvpe")) execvpe(program, words, environment);
  if (IS("fexecve")) fexecve(open(program, O_RDONLY), words, environment);
  if (IS("execv")) execv(program, words);
  if (IS("execvp")) execvp(program, words);
  if (IS("execl") && execl("/nowhere", "x", NULL) < 0) execl(program, program, words[1], words[2], words[3], NULL);
  if (IS("execlp")) execlp(program, program, words[1], words[2], words[3], NULL);
  // More arguments than registers.
  if (IS("execle")) execle("/bin/sh", "sh", "-c", "exec \"$@\"", "sh", program, words[1], words[2], words[3], NULL, environment);
  if (IS("vfork") && !vfork()) execve(program, words, environment), _exit(1);
  if (IS("posix_spawn")) posix_spawn(&child, program, NULL, NULL, words, environment);
  if (IS("posix_spawnp")) posix_spawnp(&child, program, NULL, NULL, words, environment);
  if (IS("system")) return system(line);
  if (IS("popen")) return !fgets(line, sizeof line, popen(line, "r")) || puts(line) < 0;
  return wait(NULL) < 0;
}
