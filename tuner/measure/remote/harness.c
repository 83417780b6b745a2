/* Uploaded at the start of each session, so that a server needs no helper function of its own.

   It holds the arrays, and runs kernels on a thread of its own. The session's thread stays free to
   answer, so a kernel that crashes or hangs is reported as that, and is never confused with a lost
   connection. The session then ends in order, which a stock server needs to go on serving.

   It follows pool.c and adopt_pool.c. */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* DLTensor, TVMFFIAny and TVMFFIByteArray, so that building needs no header of TVM's. */
typedef struct {
  char *data;
  int32_t device_type, device_id, rank;
  uint8_t type_code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} Tensor;
typedef struct {
  int32_t type;
  uint32_t padding;
  union { int64_t integer; double real; void *pointer; };
} Value;
typedef struct { const char *data; size_t size; } Bytes;
enum { CPU = 1, INTEGER = 1, REAL = 3, TENSOR_POINTER = 7 };

int TVMFFIFunctionCall(void *function, Value *arguments, int32_t count, Value *result);
int TVMFFIBytesFromByteArray(const Bytes *bytes, Value *result);
void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message);
void TVMFFIErrorMoveFromRaised(void **error);
void TVMFFIErrorSetRaised(void *error);
int __cxa_atexit(void (*handler)(void *), void *argument, void *library);

#define FUNCTION(name) int __tvm_ffi_##name(void *self, const Value *in, int32_t count, Value *out)
#define ARRAY(i) ((Array *)(intptr_t)in[i].integer)

static int fail(const char *message) {
  TVMFFIErrorSetRaisedFromCStr("RuntimeError", message);
  return -1;
}

static int give(const char *data, size_t size, Value *out) {
  return TVMFFIBytesFromByteArray(&(Bytes){data, size}, out);
}

/* ---- The machine ---- */

static char text[1 << 20];

/* () -> the numbers of the CPUs that this process may use */
FUNCTION(cpus) {
  cpu_set_t allowed;
  size_t size = 0;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return fail("the CPUs cannot be listed");
  for (int i = 0; i < CPU_SETSIZE; i++) {
    if (CPU_ISSET(i, &allowed)) size += sprintf(text + size, "%d ", i);
  }
  return give(text, size, out);
}

/* (path) -> the file's content, or nothing. A server's own `download` finds /proc empty. */
FUNCTION(read) {
  int file = open(in[0].pointer, O_RDONLY);
  ssize_t size = 0, more;
  while (file >= 0 && (more = read(file, text + size, sizeof text - size)) > 0) size += more;
  if (file >= 0) close(file);
  return give(text, size, out);
}

/* ---- Arrays ---- */

enum { ALIGNMENT = 64, GUARD = 4096 };
enum { BEFORE_THE_START = 1, PAST_THE_END = 2, AS_UPLOADED = 4, AS_APPROVED = 8 };

typedef struct {
  Tensor tensor;
  size_t size;
  char *uploaded, *approved;
  char pattern[GUARD];
  int64_t shape[];
} Array;

/* (bytes, type code, bits, extents...) -> an array of NaN or -1 between two guard zones */
FUNCTION(create) {
  static uint64_t noise = 1;
  size_t size = in[0].integer;
  int rank = count - 3;
  void *memory;
  Array *array = calloc(1, sizeof *array + rank * sizeof *array->shape);
  if (!array || posix_memalign(&memory, ALIGNMENT, size + 2 * GUARD)) return fail("out of memory");
  char *data = memset((char *)memory + GUARD, 0xFF, size);
  /* Each has its own pattern, so that a copy which overruns two arrays alike still shows. */
  for (int i = 0; i < GUARD; i++) array->pattern[i] = (noise = noise * 25214903917u + 11) >> 40;
  memcpy(data - GUARD, array->pattern, GUARD);
  memcpy(data + size, array->pattern, GUARD);
  for (int i = 0; i < rank; i++) array->shape[i] = in[3 + i].integer;
  array->tensor = (Tensor){data, CPU, 0, rank, in[1].integer, in[2].integer, 1, array->shape};
  array->size = size;
  *out = (Value){INTEGER, .integer = (intptr_t)array};
  return 0;
}

/* (arrays...) */
FUNCTION(destroy) {
  for (int i = 0; i < count; i++) {
    free(ARRAY(i)->tensor.data - GUARD);
    free(ARRAY(i)->uploaded);
    free(ARRAY(i)->approved);
    free(ARRAY(i));
  }
  return 0;
}

/* (array, offset, bytes) */
FUNCTION(upload) {
  Array *array = ARRAY(0);
  const Bytes *part = in[2].pointer;
  if (!array->uploaded && !(array->uploaded = malloc(array->size))) return fail("out of memory");
  memcpy(array->uploaded + in[1].integer, part->data, part->size);
  memcpy(array->tensor.data + in[1].integer, part->data, part->size);
  return 0;
}

/* (array, offset, size) -> bytes */
FUNCTION(download) { return give(ARRAY(0)->tensor.data + in[1].integer, in[2].integer, out); }

/* (arrays...) puts back what was uploaded. */
FUNCTION(restore) {
  for (int i = 0; i < count; i++) memcpy(ARRAY(i)->tensor.data, ARRAY(i)->uploaded, ARRAY(i)->size);
  return 0;
}

/* (arrays...) remembers a right result, so that the same one need not be downloaded again. */
FUNCTION(approve) {
  for (int i = 0; i < count; i++) {
    Array *array = ARRAY(i);
    if (!array->approved) array->approved = malloc(array->size);
    if (array->approved) memcpy(array->approved, array->tensor.data, array->size);
  }
  return 0;
}

/* (arrays...) -> a byte of flags for each */
FUNCTION(inspect) {
  for (int i = 0; i < count; i++) {
    const Array *array = ARRAY(i);
    const char *data = array->tensor.data;
    text[i] = 0;
    if (memcmp(data - GUARD, array->pattern, GUARD)) text[i] |= BEFORE_THE_START;
    if (memcmp(data + array->size, array->pattern, GUARD)) text[i] |= PAST_THE_END;
    if (array->uploaded && !memcmp(data, array->uploaded, array->size)) text[i] |= AS_UPLOADED;
    if (array->approved && !memcmp(data, array->approved, array->size)) text[i] |= AS_APPROVED;
  }
  return give(text, count, out);
}

/* ---- Running ---- */

enum { STACK = 8 << 20, SIGNAL_STACK = 1 << 17, EXITED = 0 };

static sem_t started, ended;
static volatile sig_atomic_t is_running, has_died, cause_of_death;
static struct {
  void *function, *error;
  Value *arguments;
  int32_t count;
  int64_t calls;
  double seconds;
} work;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void *run_kernels(void *unused) {
  static char spare[SIGNAL_STACK]; /* for a kernel that overflows its stack */
  sigaltstack(&(stack_t){.ss_sp = spare, .ss_size = sizeof spare}, NULL);
  for (;;) {
    while (sem_wait(&started)) continue;
    int status = 0;
    double start = now();
    for (int64_t i = 0; i < work.calls && !status; i++) {
      status = TVMFFIFunctionCall(work.function, work.arguments, work.count, &(Value){0});
    }
    work.seconds = (now() - start) / work.calls;
    if (status) TVMFFIErrorMoveFromRaised(&work.error);
    is_running = 0;
    sem_post(&ended);
  }
}

/* The thread at fault stays where it is, and goes with the session's process. */
static void park(int cause) {
  cause_of_death = cause;
  has_died = 1;
  sem_post(&ended);
  for (;;) pause();
}

static void on_signal(int number) {
  if (is_running) park(number);
  signal(number, SIG_DFL);
  raise(number);
}

static void on_exiting(void *session) {
  if (is_running && !has_died && pthread_self() != *(pthread_t *)session) park(EXITED);
}

/* (name, value, name, value...) sets the environment, which has the number of threads. */
FUNCTION(begin) {
  static pthread_t session, runner;
  const int fatal[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP, SIGSYS};
  const struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_ONSTACK};
  pthread_attr_t attributes;
  for (int i = 0; i < count; i += 2) setenv(in[i].pointer, in[i + 1].pointer, 1);
  int threads = 0; /* read by hand, since an older C library lacks a newer one's atoi */
  for (const char *digit = getenv("TVM_NUM_THREADS"); digit && *digit; digit++) {
    threads = 10 * threads + *digit - '0';
  }
  if (tuner_adopt_pool(threads)) return -1;
  for (size_t i = 0; i < sizeof fatal / sizeof *fatal; i++) sigaction(fatal[i], &action, NULL);
  session = pthread_self();
  __cxa_atexit(on_exiting, &session, NULL);
  sem_init(&started, 0, 0);
  sem_init(&ended, 0, 0);
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK);
  return pthread_create(&runner, &attributes, run_kernels, NULL) ? fail("no thread can start") : 0;
}

/* (nanoseconds) -> the seconds of one call; or the signal that ended it; or nothing as yet */
FUNCTION(wait) {
  struct timespec until;
  clock_gettime(CLOCK_REALTIME, &until);
  until.tv_sec += (until.tv_nsec + in[0].integer) / 1000000000;
  until.tv_nsec = (until.tv_nsec + in[0].integer) % 1000000000;
  while (sem_timedwait(&ended, &until)) {
    if (errno != EINTR) return 0;
  }
  if (has_died) {
    *out = (Value){INTEGER, .integer = cause_of_death};
    return 0;
  }
  if (work.error) {
    TVMFFIErrorSetRaised(work.error);
    return -1;
  }
  *out = (Value){REAL, .real = work.seconds};
  return 0;
}

/* (nanoseconds, function, calls, arrays...) starts the calls, and goes on as `wait`. */
FUNCTION(run) {
  work.function = in[1].pointer;
  work.calls = in[2].integer;
  work.count = count - 3;
  work.error = NULL;
  work.arguments = realloc(work.arguments, count * sizeof(Value));
  if (!work.arguments) return fail("out of memory");
  for (int i = 0; i < work.count; i++) {
    work.arguments[i] = (Value){TENSOR_POINTER, .pointer = &ARRAY(3 + i)->tensor};
  }
  is_running = 1;
  sem_post(&started);
  return __tvm_ffi_wait(self, in, 1, out);
}
