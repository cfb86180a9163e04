// Preloaded into a daemon. While a file of that name is in its state folder, holding a number:
//   shift-clock      the wall clock is so many seconds ahead
//   slow-directory   each lookup of a user takes so many seconds
//   fail-directory   each lookup of a user fails with that error, or for -1 finds nobody
//   in-group         every user is also in the group of that number, named "remote", which otherwise is unknown
//   hang-disk        no sync returns, and no change of a file in the state folder
//   hang-stderr      no line to a tenant is ever written
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <pwd.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static long setting(const char *name) {
  char path[512];
  long value = 0;
  snprintf(path, sizeof path, "%s/%s", getenv("GPUSLICE_HOME"), name);
  FILE *file = fopen(path, "re");
  if (!file) return 0;
  if (fscanf(file, "%ld", &value) != 1) value = 0;
  fclose(file);
  return value;
}

int clock_gettime(clockid_t clock, struct timespec *time) {
  int code = syscall(SYS_clock_gettime, clock, time);
  if (clock == CLOCK_REALTIME) time->tv_sec += setting("shift-clock");
  return code;
}

int getpwuid_r(uid_t uid, struct passwd *user, char *room, size_t size, struct passwd **found) {
  sleep(setting("slow-directory"));
  *found = NULL;
  int error = setting("fail-directory");
  if (error < 0) return 0;
  // The C library sets both.
  if (error) return errno = error;
  return ((typeof(&getpwuid_r))dlsym(RTLD_NEXT, "getpwuid_r"))(uid, user, room, size, found);
}

int fsync(int descriptor) {
  while (setting("hang-disk")) usleep(10000);
  return syscall(SYS_fsync, descriptor);
}

static void await_disk(const char *path) {
  const char *home = getenv("GPUSLICE_HOME");
  while (!strncmp(path, home, strlen(home)) && setting("hang-disk")) usleep(10000);
}

int open64(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  int mode = va_arg(rest, int);
  va_end(rest);
  if (flags & O_CREAT) await_disk(path);
  return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

int mkdir(const char *path, mode_t mode) {
  await_disk(path);
  return mkdirat(AT_FDCWD, path, mode);
}

int chmod(const char *path, mode_t mode) {
  await_disk(path);
  return fchmodat(AT_FDCWD, path, mode, 0);
}

int unlink(const char *path) {
  await_disk(path);
  return unlinkat(AT_FDCWD, path, 0);
}

ssize_t write(int descriptor, const void *bytes, size_t count) {
  while (count > 15 && !memcmp(bytes, "gpuslice: tenant", 16) && setting("hang-stderr")) usleep(10000);
  return syscall(SYS_write, descriptor, bytes, count);
}

int getgrouplist(const char *user, gid_t own, gid_t *groups, int *count) {
  groups[0] = own;
  groups[1] = setting("in-group");
  return *count = groups[1] ? 2 : 1;
}

int getgrgid_r(gid_t gid, struct group *group, char *room, size_t size, struct group **found) {
  if (!gid || gid != setting("in-group"))
    return ((typeof(&getgrgid_r))dlsym(RTLD_NEXT, "getgrgid_r"))(gid, group, room, size, found);
  static char *nobody[] = {NULL};
  *group = (struct group){"remote", "", gid, nobody};
  *found = group;
  return 0;
}
