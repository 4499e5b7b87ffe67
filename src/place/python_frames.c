#include "place/python_frames.h"

#include <dlfcn.h>
#include <sys/queue.h>
#include <sys/types.h>

#include "base/clock.h"
#include "base/doorbell.h"
#include "base/thread.h"
#include "job/python_path.h"
#include "place/frames.h"

/* A busy thread gives up the GIL within 5 ms. Each miss halves the patience, so that a program in which the GIL's
 * holder often waits for the caller is not slowed much. */
#define MOST_PATIENCE (320 * OB_MILLISECOND)
#define LEAST_PATIENCE (10 * OB_MILLISECOND)

enum { LONGEST_LEAD = 64 };

typedef struct object object;

#define PYTHON_FUNCTIONS(X)                                                                                            \
    X(int, Py_IsInitialized, (void))                                                                                   \
    X(int, Py_AtExit, (void (*)(void)))                                                                                \
    X(const char *, Py_GetVersion, (void))                                                                             \
    X(void, Py_DecRef, (object *))                                                                                     \
    X(int, PyGILState_Ensure, (void))                                                                                  \
    X(void *, PyGILState_GetThisThreadState, (void))                                                                   \
    X(void *, PyEval_SaveThread, (void))                                                                               \
    X(void, PyEval_RestoreThread, (void *))                                                                            \
    X(void, PyErr_Fetch, (object **, object **, object **))                                                            \
    X(void, PyErr_Restore, (object *, object *, object *))                                                             \
    X(object *, PyThreadState_GetFrame, (void *))                                                                      \
    X(object *, PyFrame_GetBack, (object *))                                                                           \
    X(object *, PyFrame_GetCode, (object *))                                                                           \
    X(int, PyFrame_GetLineNumber, (object *))                                                                          \
    X(object *, PySys_GetObject, (const char *))                                                                       \
    X(object *, PyObject_CallNoArgs, (object *))                                                                       \
    X(object *, PyObject_GetAttrString, (object *, const char *))                                                      \
    X(int, PyDict_Next, (object *, ssize_t *, object **, object **))                                                   \
    X(unsigned long, PyLong_AsUnsignedLong, (object *))                                                                \
    X(const char *, PyUnicode_AsUTF8, (object *))                                                                      \
    X(void, Py_IncRef, (object *))

static struct {
#define X(result, name, parameters) result(*name) parameters; // NOLINT(bugprone-macro-parentheses)
    PYTHON_FUNCTIONS(X)
#undef X
    void *(*running_thread_state)(void);
    int (*PyGC_Disable)(void), (*PyGC_Enable)(void); /* from 3.10 */
    bool has_gil;
} py;

static _Atomic bool is_usable;

static bool find(void *function, const char *name)
{
    void *found = dlsym(RTLD_DEFAULT, name);
    memcpy(function, &found, sizeof found);
    return found != NULL;
}

void ob_python_frames_start(void)
{
    bool has_all = find(&py.running_thread_state, "PyThreadState_GetUnchecked") ||
                   find(&py.running_thread_state, "_PyThreadState_UncheckedGet");
#define X(result, name, parameters) has_all = has_all && find(&py.name, #name);
    PYTHON_FUNCTIONS(X)
#undef X
    if (has_all && find(&py.PyGC_Enable, "PyGC_Enable"))
        find(&py.PyGC_Disable, "PyGC_Disable");
    py.has_gil = has_all && strstr(py.Py_GetVersion(), "free-threading") == NULL;
    dlerror();
    is_usable = has_all;
}

/* ---- Reading frames, under the GIL ---- */

typedef struct saved_state {
    object *type, *value, *traceback;
    bool was_collecting;
} saved_state;

/* From 3.11, asking for a frame makes an object. That could start the collector, which runs the program's code. */
static saved_state begin_reading(void)
{
    saved_state saved = {.was_collecting = py.PyGC_Disable != NULL && py.PyGC_Disable()};
    py.PyErr_Fetch(&saved.type, &saved.value, &saved.traceback);
    return saved;
}

static void end_reading(saved_state saved)
{
    py.PyErr_Restore(saved.type, saved.value, saved.traceback);
    if (saved.was_collecting)
        py.PyGC_Enable();
}

/* The text lasts as long as the frame, whose code holds it. */
static const char *text_of(object *frame, const char *attribute)
{
    object *code = py.PyFrame_GetCode(frame), *value = py.PyObject_GetAttrString(code, attribute);
    const char *text = value != NULL ? py.PyUnicode_AsUTF8(value) : NULL;
    if (text == NULL)
        py.PyErr_Restore(NULL, NULL, NULL);
    py.Py_DecRef(value);
    py.Py_DecRef(code);
    return text != NULL ? text : "?";
}

/* Keeps the innermost frame, the first one in another package, and the first that is the program's own. Takes over the
 * reference to `frame`. */
static void read_frames(ob_job_place *place, object *frame)
{
    const char *package = NULL;
    for (unsigned kept = 0; frame != NULL;) {
        const char *file = text_of(frame, "co_filename"), *in_library = ob_python_path_in_library(file);
        if (kept == 0 || in_library == NULL ||
            (kept == 1 && strncmp(package, in_library, strcspn(package, "/") + 1) != 0)) {
            int line = py.PyFrame_GetLineNumber(frame);
            ob_frames_append(place, file, line > 0 ? (uint64_t)line : 0, text_of(frame, "co_name"));
            package = in_library;
            kept++;
        }
        object *caller = in_library != NULL ? py.PyFrame_GetBack(frame) : NULL;
        py.Py_DecRef(frame);
        frame = caller;
    }
}

/* ---- The thread that takes the GIL ---- */

typedef struct request {
    LIST_ENTRY(request) entry;
    ob_job_place *place;
    pthread_t thread;
    bool is_taken;
    _Atomic bool is_answered;
} request;

static struct {
    pthread_mutex_t lock; /* never held while waiting for the GIL */
    LIST_HEAD(, request) requests;
    _Atomic bool is_wanted;
    ob_doorbell asked, answered;
    bool has_reader;
    unsigned misses;
    pthread_t leader; /* the Python thread that waits most, by a running vote */
    unsigned lead;
} shared = {.lock = PTHREAD_MUTEX_INITIALIZER};

void ob_python_frames_after_fork(void)
{
    memset(&shared, 0, sizeof shared);
    pthread_mutex_init(&shared.lock, NULL);
}

static void vote_for(pthread_t thread)
{
    if (shared.lead == 0)
        shared.leader = thread;
    if (pthread_equal(shared.leader, thread))
        shared.lead += shared.lead < LONGEST_LEAD;
    else
        shared.lead--;
}

/* `frames` has each Python thread's innermost frame, the oldest thread's last. */
static void answer(request *asked, object *frames)
{
    object *thread, *frame, *own = NULL, *leader = NULL, *oldest = NULL;
    for (ssize_t position = 0; py.PyDict_Next(frames, &position, &thread, &frame); oldest = frame) {
        pthread_t id = py.PyLong_AsUnsignedLong(thread);
        own = pthread_equal(id, asked->thread) ? frame : own;
        leader = shared.lead > 0 && pthread_equal(id, shared.leader) ? frame : leader;
    }
    if (own != NULL)
        vote_for(asked->thread);
    frame = own != NULL ? own : leader != NULL ? leader : oldest;
    if (frame == NULL || (own == NULL && !py.has_gil))
        return; /* without a GIL, only the frames of a thread that waits for this answer stand still */
    asked->place->kind = own != NULL ? OB_PLACE_PYTHON : OB_PLACE_PYTHON_ELSEWHERE;
    py.Py_IncRef(frame);
    read_frames(asked->place, frame);
}

static void answer_all(void)
{
    pthread_mutex_lock(&shared.lock);
    shared.is_wanted = false;
    for (request *each = LIST_FIRST(&shared.requests); each != NULL; each = LIST_NEXT(each, entry))
        each->is_taken = !each->is_answered;
    pthread_mutex_unlock(&shared.lock);

    saved_state saved = begin_reading();
    object *current_frames = py.PySys_GetObject("_current_frames");
    object *frames = current_frames != NULL ? py.PyObject_CallNoArgs(current_frames) : NULL;
    pthread_mutex_lock(&shared.lock);
    for (request *each = LIST_FIRST(&shared.requests); each != NULL; each = LIST_NEXT(each, entry)) {
        if (each->is_taken && frames != NULL)
            answer(each, frames);
        each->is_answered |= each->is_taken;
    }
    pthread_mutex_unlock(&shared.lock);
    py.Py_DecRef(frames);
    end_reading(saved);
}

static bool is_set(void *flag)
{
    return *(_Atomic bool *)flag;
}

static void stop(void)
{
    is_usable = false;
}

/* It keeps its thread state, as a daemon thread does, so Python stops it safely when the interpreter ends. */
static void *keep_answering(void *unused)
{
    (void)unused;
    py.PyGILState_Ensure();
    py.Py_AtExit(stop);
    for (;;) {
        answer_all();
        void *state = py.PyEval_SaveThread();
        ob_doorbell_ring(&shared.answered);
        ob_doorbell_sleep(&shared.asked, is_set, &shared.is_wanted, -1);
        py.PyEval_RestoreThread(state);
    }
    return NULL;
}

static bool ask(ob_job_place *place, pthread_t thread)
{
    request asked = {.place = place, .thread = thread};
    pthread_mutex_lock(&shared.lock);
    LIST_INSERT_HEAD(&shared.requests, &asked, entry);
    shared.is_wanted = true;
    shared.has_reader = shared.has_reader || ob_thread_start("ob-python", keep_answering, NULL);
    int64_t patience = shared.has_reader ? MOST_PATIENCE >> shared.misses : 0;
    pthread_mutex_unlock(&shared.lock);

    ob_doorbell_ring(&shared.asked);
    ob_doorbell_sleep(&shared.answered, is_set, &asked.is_answered, patience);

    pthread_mutex_lock(&shared.lock);
    LIST_REMOVE(&asked, entry);
    shared.misses += !asked.is_answered && MOST_PATIENCE >> shared.misses > LEAST_PATIENCE;
    pthread_mutex_unlock(&shared.lock);
    return place->frames[0] != '\0';
}

bool ob_python_frames_find_here(ob_job_place *place)
{
    if (!is_usable || !py.Py_IsInitialized())
        return false;
    /* Up to 3.11 the running state is that of the GIL's holder, and since then this thread's if it holds the GIL. */
    void *state = py.PyGILState_GetThisThreadState();
    if (state == NULL || state != py.running_thread_state())
        return ask(place, pthread_self());
    saved_state saved = begin_reading();
    place->kind = OB_PLACE_PYTHON;
    read_frames(place, py.PyThreadState_GetFrame(state));
    end_reading(saved);
    pthread_mutex_lock(&shared.lock);
    vote_for(pthread_self());
    pthread_mutex_unlock(&shared.lock);
    return place->frames[0] != '\0';
}

bool ob_python_frames_find_of(ob_job_place *place, pthread_t thread)
{
    return is_usable && py.has_gil && py.Py_IsInitialized() && ask(place, thread);
}
