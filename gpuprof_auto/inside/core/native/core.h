/* What the files of the native core share. ../twin has the same interface in Python, and documents it.
 * All state is touched under the GIL, unless its comment says otherwise. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <structmember.h>
#include <time.h>

#ifdef Py_GIL_DISABLED
#error "The core relies on the GIL, which importing it would switch on for the whole program."
#endif

/* A method table takes every kind of function under one type. */
#define FUNCTION(function) ((PyCFunction)(void (*)(void))(function))

static inline int64_t clock_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static inline int64_t now_ns(void) { return clock_ns(CLOCK_MONOTONIC); }

static inline int *frames_left(PyThreadState *thread)
{
#if PY_VERSION_HEX >= 0x030C0000
    return &thread->py_recursion_remaining;
#elif PY_VERSION_HEX >= 0x030B0000
    return &thread->recursion_remaining;
#else
    return &thread->recursion_depth;
#endif
}

/* Frames of ours do not count towards the program's recursion limit. */
static inline void allow_frames(PyThreadState *thread, int frames)
{
    *frames_left(thread) += PY_VERSION_HEX >= 0x030B0000 ? frames : -frames;
}

/* shield.c */
extern PyMethodDef shield_functions[];
void raise_shield(void);
void lower_shield(void);

/* faults.c */
extern PyMethodDef fault_functions[];
extern volatile int64_t next_look_ns;
extern pthread_t latest_writer;
void claim_sigbus(int64_t time_ns);

static inline void before_writing(int64_t time_ns)
{
    if (time_ns >= next_look_ns || pthread_self() != latest_writer)
        claim_sigbus(time_ns);
}

/* rings.c. Records are laid out as in rundir/step_log.py. */
enum { STEPS, SPANS, IDLE_SPANS, PAUSES, STACKS, DEVICE_STEPS, RESULTS, REQUEST_EVENTS, REQUEST_IDS, LOADS, RINGS };

typedef volatile struct {
    int64_t end_ns;
    uint64_t thread;
    int64_t name, start_ns;
} SpanRecord;

typedef struct {
    SpanRecord *record; /* NULL if it is not logged */
    int64_t start_ns;
    int name, ring, log_number;
} OpenSpan;

extern PyMethodDef ring_functions[];
extern int log_number;
extern int64_t spans_until_idle;
extern _Atomic int64_t busy_since_ns;
void *take_slot(int ring, size_t size);
void open_span(OpenSpan *span, int ring, int name);
void close_span(const OpenSpan *span);

/* scopes.c */
extern PyMethodDef scope_functions[];
extern PyTypeObject ScopeType, EnteredType;
int prepare_scopes(void);

/* steps.c */
typedef volatile struct {
    int64_t end_ns, cpu_ns, device_ns, number;
    uint32_t batch_size, tokens, context;
    uint8_t stage, is_captured, follows_idle, graph_replays;
    uint64_t thread;
    int64_t start_ns;
} StepRecord;

typedef struct {
    PyObject_HEAD
    PyObject *source, *stage, *batch_size, *tokens, *context, *mode, *late_context, *device_marks;
    long long number, start_ns, end_ns, cpu_start_ns, off_cpu_ns, graph_replays;
    unsigned long thread;
    void *task; /* its context, only ever compared */
    char is_counted, is_open, is_captured, is_labelled, stage_code;
    int log_number;
    StepRecord *record;
} Step;

extern PyMethodDef step_functions[];
extern PyTypeObject StepType;
int prepare_steps(void);
Step *new_step(PyObject *description, PyObject *default_stage, PyObject *source);
void log_step_start(Step *step, bool follows_idle);
bool stop_step_clock(Step *step);
void log_step_end(Step *step);

/* progress.c */
extern PyMethodDef progress_functions[];
extern PyTypeObject ProgressType;
int prepare_progress(void);
