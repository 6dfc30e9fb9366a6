/* A double of AMD's librpd_tracer.so, with the C functions and the rules of the real one: starts are counted,
   rows reach the database only in a flush, and a flush holds the lock that a start waits for.
   launch_kernel stands for a HIP call. With RPD_DOUBLE_HANGS set, a flush never returns. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

int sqlite3_open(const char *, void **), sqlite3_close(void *), sqlite3_busy_timeout(void *, int);
int sqlite3_exec(void *, const char *, void *, void *, char **);

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int starts, depth;
static long long ids, opened_at[64], opened_label[64];
static char pending[1 << 22], *end = pending;

static long long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}
static long long new_id(void) { return ((long long)getpid() << 32) + ++ids; }
static long long string(const char *text) {
  long long id = new_id();
  end += sprintf(end, "insert into rocpd_string values (%lld, '%s');", id, text);
  return id;
}
static long long call(const char *name, long long label, long long start) {
  long long id = new_id(), name_id = string(name);
  end += sprintf(end, "insert into rocpd_api values (%lld, %d, %d, %lld, %lld, %lld, %lld);", id, getpid(), gettid(),
                 start, now(), name_id, label);
  return id;
}

void rpdstart(void) {
  pthread_mutex_lock(&lock);
  starts++;
  pthread_mutex_unlock(&lock);
}
void rpdstop(void) {
  if (--starts < 0 || depth) abort();
}
void rpdflush(void) {
  void *database;
  pthread_mutex_lock(&lock);
  while (getenv("RPD_DOUBLE_HANGS")) pause();
  sqlite3_open(getenv("RPDT_FILENAME"), &database);
  sqlite3_busy_timeout(database, 10000);
  sqlite3_exec(database, "begin immediate", 0, 0, 0);
  if (sqlite3_exec(database, pending, 0, 0, 0) || sqlite3_exec(database, "commit", 0, 0, 0)) abort();
  sqlite3_close(database);
  *(end = pending) = 0;
  pthread_mutex_unlock(&lock);
}
int roctxRangePushA(const char *label) {
  opened_label[depth] = string(label);
  opened_at[depth] = now();
  return depth++;
}
int roctxRangePop(void) {
  if (--depth < 0) abort();
  call("UserMarker", opened_label[depth], opened_at[depth]);
  return depth;
}
void launch_kernel(const char *name) {
  if (!starts && !atoi(getenv("RPDT_AUTOSTART") ?: "1")) return;
  long long launch = call("hipLaunchKernel", 0, now()), op = new_id(), start = now();
  long long name_id = string(name), type_id = string("KernelExecution");
  end += sprintf(end, "insert into rocpd_op values (%lld, 2, 0, %lld, %lld, %lld, %lld);"
                 "insert into rocpd_api_ops values (null, %lld, %lld);", op, start, start + 900, name_id, type_id, launch, op);
}
