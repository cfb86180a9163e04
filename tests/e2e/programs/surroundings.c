// Preloaded into a daemon. While a file of that name is in its state folder, holding a number:
//   shift-clock      the wall clock is so many seconds ahead
//   slow-directory   each lookup of a user takes so many seconds
//   fail-directory   each lookup of a user fails with that error, or for -1 finds nobody
//   in-group         every user is also in the group of that number, named "remote", which otherwise is unknown
//   hang-disk        no sync returns
#define _GNU_SOURCE
#include <dlfcn.h>
#include <grp.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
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
  return error ? error : ((typeof(&getpwuid_r))dlsym(RTLD_NEXT, "getpwuid_r"))(uid, user, room, size, found);
}

int fsync(int descriptor) {
  while (setting("hang-disk")) usleep(10000);
  return syscall(SYS_fsync, descriptor);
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
