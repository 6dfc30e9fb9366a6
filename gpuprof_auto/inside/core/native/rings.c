/* Writing records into the step log. Python hands out its slots, a block at a time. */

#include "core.h"
#include <sys/stat.h>

enum { SHORTEST_YOUNG_GC_NS = 100000, OLDEST_GENERATION = 2, FIRST_GC_NAME = 1 };
enum { SHORTEST_STOP_NS = 250000000, STOPPED_NAME = 4 };

static struct {
    char *next, *end;
    Py_ssize_t claimed; /* bytes, over all its rounds */
} rings[RINGS];
static PyObject *claim;

int log_number; /* tells a record of this log from one of an earlier log, or of a parent's */
int64_t spans_until_idle;
_Atomic int64_t busy_since_ns; /* the latest start or end of a step, or 0; read without the GIL */

static void claim_block(int ring)
{
    Py_ssize_t claimed = rings[ring].claimed, start, end;
    int asked_of = log_number;
    Py_buffer memory;
    PyObject *callback = Py_NewRef(claim);
    raise_shield();
    PyObject *block = PyObject_CallFunction(callback, "in", ring, claimed);
    if (block && block != Py_None && PyArg_ParseTuple(block, "w*nn", &memory, &start, &end)) {
        /* Meanwhile another thread may have been given the same block. The memory is never unmapped. */
        bool is_new = asked_of == log_number && claimed == rings[ring].claimed;
        if (is_new && 0 <= start && start <= end && end <= memory.len) {
            rings[ring].next = (char *)memory.buf + start;
            rings[ring].end = (char *)memory.buf + end;
            rings[ring].claimed += end - start;
        }
        PyBuffer_Release(&memory);
    }
    if (PyErr_Occurred())
        PyErr_WriteUnraisable(callback);
    Py_XDECREF(block);
    Py_DECREF(callback);
    lower_shield();
}

void *take_slot(int ring, size_t size)
{
    while ((size_t)(rings[ring].end - rings[ring].next) < size) {
        Py_ssize_t claimed = rings[ring].claimed;
        if (!claim)
            return NULL;
        claim_block(ring);
        if (rings[ring].claimed == claimed)
            return NULL;
    }
    rings[ring].next += size;
    return rings[ring].next - size;
}

static SpanRecord *take_span(int ring)
{
    if (ring == SPANS && --spans_until_idle < 0)
        ring = IDLE_SPANS;
    return take_slot(ring, sizeof(SpanRecord));
}

/* A record whose start is 0 is unused, so a kill at any point leaves nothing that is half true. */
static void write_span(SpanRecord *record, int name, int64_t start_ns, int64_t end_ns)
{
    before_writing(end_ns ? end_ns : start_ns);
    record->start_ns = 0;
    record->end_ns = end_ns;
    record->thread = (uint64_t)pthread_self();
    record->name = name;
    record->start_ns = start_ns;
}

static void append_span(int ring, int name, int64_t start_ns, int64_t end_ns)
{
    SpanRecord *record = take_span(ring);
    if (record)
        write_span(record, name, start_ns, end_ns);
}

void open_span(OpenSpan *span, int ring, int name)
{
    SpanRecord *record = take_span(ring);
    *span = (OpenSpan){record, record ? now_ns() : 0, name, ring, log_number};
    if (record)
        write_span(record, name, span->start_ns, 0);
}

void close_span(const OpenSpan *span)
{
    if (span->log_number != log_number)
        return;
    int64_t end_ns = now_ns();
    before_writing(end_ns);
    if (span->record->start_ns == span->start_ns)
        span->record->end_ns = end_ns;
    else /* the ring has come round */
        append_span(span->ring, span->name, span->start_ns, end_ns);
}

static PyObject *start_log(PyObject *module, PyObject *callback)
{
    memset(rings, 0, sizeof rings);
    log_number++;
    spans_until_idle = INT64_MAX;
    busy_since_ns = 0;
    Py_XSETREF(claim, callback == Py_None ? NULL : Py_NewRef(callback));
    Py_RETURN_NONE;
}

static PyObject *log_span(PyObject *module, PyObject *args)
{
    int ring, name;
    long long start_ns;
    if (!PyArg_ParseTuple(args, "iiL", &ring, &name, &start_ns))
        return NULL;
    if (ring != SPANS && ring != PAUSES)
        return PyErr_Format(PyExc_ValueError, "that ring holds no spans");
    append_span(ring, name, start_ns, now_ns());
    Py_RETURN_NONE;
}

static PyObject *log_record(PyObject *module, PyObject *args)
{
    int ring;
    const char *content;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "iy#", &ring, &content, &size))
        return NULL;
    if (ring < 0 || ring >= RINGS || size < 8 || size % 8)
        return PyErr_Format(PyExc_ValueError, "it is no record of that ring");
    volatile int64_t *words = take_slot(ring, size);
    if (words) {
        before_writing(now_ns());
        words[size / 8 - 1] = 0;
        for (Py_ssize_t i = 0; i < size / 8; i++) {
            int64_t word;
            memcpy(&word, content + 8 * i, 8);
            words[i] = word;
        }
    }
    Py_RETURN_NONE;
}

static PyObject *log_idleness(PyObject *module, PyObject *unused)
{
    spans_until_idle = busy_since_ns = 0;
    Py_RETURN_NONE;
}

static PyObject *on_gc(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    static OpenSpan collection;
    PyObject *given = count == 2 && PyDict_Check(args[1]) ? PyDict_GetItemString(args[1], "generation") : NULL;
    if (!given || !PyLong_Check(given) || !PyUnicode_Check(args[0]))
        Py_RETURN_NONE;
    int generation = PyLong_AsLong(given);
    if (PyUnicode_CompareWithASCIIString(args[0], "start") == 0) {
        collection = (OpenSpan){.start_ns = now_ns()};
        if (generation == OLDEST_GENERATION)
            open_span(&collection, PAUSES, FIRST_GC_NAME + generation);
    } else if (collection.record) {
        close_span(&collection);
    } else if (collection.start_ns && now_ns() - collection.start_ns >= SHORTEST_YOUNG_GC_NS) {
        append_span(PAUSES, FIRST_GC_NAME + generation, collection.start_ns, now_ns());
    }
    Py_RETURN_NONE;
}

/* Without the GIL, which the stepping thread would have to give up twenty times a second. So a sleep
 * that ends far too late shows that the whole process stood still. */
static PyObject *wait_for_message_or_overrun(PyObject *module, PyObject *args)
{
    const char *path;
    long long known_size, overrun_after_ns, poll_ns;
    long long size = 0;
    int64_t due_ns = 0, woke_ns = 0;
    int polls;
    if (!PyArg_ParseTuple(args, "yLLLi", &path, &known_size, &overrun_after_ns, &poll_ns, &polls))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (bool has_news = false; !has_news && polls > 0; polls--) {
        due_ns = now_ns() + poll_ns;
        nanosleep(&(struct timespec){poll_ns / 1000000000, poll_ns % 1000000000}, NULL);
        woke_ns = now_ns();
        struct stat file;
        int64_t since_ns = busy_since_ns;
        size = stat(path, &file) == 0 ? file.st_size : 0;
        has_news = size != known_size || (since_ns && woke_ns - since_ns >= overrun_after_ns) ||
                   woke_ns - due_ns >= SHORTEST_STOP_NS;
    }
    Py_END_ALLOW_THREADS
    if (woke_ns - due_ns >= SHORTEST_STOP_NS)
        append_span(PAUSES, STOPPED_NAME, due_ns, woke_ns);
    return Py_BuildValue("iL", polls, size);
}

PyMethodDef ring_functions[] = {
    {"start_log", start_log, METH_O, NULL},
    {"log_span", log_span, METH_VARARGS, NULL},
    {"log_record", log_record, METH_VARARGS, NULL},
    {"log_idleness", log_idleness, METH_NOARGS, NULL},
    {"on_gc", FUNCTION(on_gc), METH_FASTCALL, NULL},
    {"wait_for_message_or_overrun", wait_for_message_or_overrun, METH_VARARGS, NULL},
    {0},
};
