/* An NVTX tool, loaded through NVTX_INJECTION64_PATH as Nsight Systems is.
   Appends "pid push colour name" and "pid pop" lines to the file named by NVTX_LISTENER_LOG, if any. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* From nvToolsExt.h and nvtxTypes.h. */
typedef struct {
  uint16_t version, size;
  uint32_t category;
  int32_t color_type;
  uint32_t color;
  int32_t payload_type, reserved;
  uint64_t payload;
  int32_t message_type;
  const char *message;
} EventAttributes;
typedef struct {
  size_t size;
  int (*get_module_functions)(int module, void ****table, unsigned *count);
} Callbacks;
enum { EXPORT_CALLBACKS = 1, MODULE_CORE2 = 5 };
enum { RANGE_PUSH = 4, RANGE_POP = 5, REGISTER_STRING = 10, DOMAIN_CREATE = 12 };

static int log_file;

static int push(void *domain, const EventAttributes *range) {
  return log_file >= 0 && dprintf(log_file, "%d push %06x %s\n", getpid(), range->color & 0xffffff, range->message) < 0;
}
static int pop(void *domain) { return log_file >= 0 && dprintf(log_file, "%d pop\n", getpid()) < 0; }
/* A string's handle is the string itself, so push can print it. */
static void *register_string(void *domain, const char *text) { return strdup(text); }
static void *create_domain(const char *name) { return strdup(name); }

int InitializeInjectionNvtx2(const void *(*get_export_table)(uint32_t)) {
  const Callbacks *callbacks = get_export_table(EXPORT_CALLBACKS);
  void ***table;
  unsigned count;
  callbacks->get_module_functions(MODULE_CORE2, &table, &count);
  *table[RANGE_PUSH] = push;
  *table[RANGE_POP] = pop;
  *table[REGISTER_STRING] = register_string;
  *table[DOMAIN_CREATE] = create_domain;
  const char *log = getenv("NVTX_LISTENER_LOG");
  log_file = log ? open(log, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600) : -1;
  return 1;
}
