/* What one call of an exported library needs besides the pool: its memory, and the few functions
   of TVM's runtime that kernels use. It follows pool.c and the library's header.

   A call's memory is one block:

     | arena and other planned buffers | shared scratch | scratch of share 0 | of share 1 | ...

   Kernels take scratch and give it back like a stack, and its depth is worked out at export. */
#include <stdlib.h>
#include <sys/mman.h>

enum { TUNER_ALIGNMENT = 64, TUNER_HUGE_PAGE = 2 << 20, TUNER_KEPT_BLOCKS = 64 };

static size_t tuner_round_up(size_t size) {
  return (size + TUNER_ALIGNMENT - 1) / TUNER_ALIGNMENT * TUNER_ALIGNMENT;
}

static char *tuner_aligned(const void *memory) { return (char *)tuner_round_up((uintptr_t)memory); }

/* ---- Memory that the library owns ---- */

/* Blocks are kept between calls, since fresh pages cost more than a small model does. */
typedef struct {
  _Alignas(TUNER_ALIGNMENT) size_t size;
} TunerBlock;

static TunerBlock *_Atomic tuner_blocks[TUNER_KEPT_BLOCKS];

static TunerBlock *tuner_take_block(size_t size) {
  for (int i = 0; i < TUNER_KEPT_BLOCKS; i++) {
    TunerBlock *kept = atomic_exchange(&tuner_blocks[i], NULL);
    if (!kept) continue;
    tuner_took_over(kept);
    if (kept->size >= size) return kept;
    free(kept);
  }
  const int is_huge = size >= TUNER_HUGE_PAGE;
  TunerBlock *block;
  void *memory;
  if (posix_memalign(&memory, is_huge ? TUNER_HUGE_PAGE : TUNER_ALIGNMENT, sizeof *block + size)) {
    return NULL;
  }
  if (is_huge) madvise(memory, size, MADV_HUGEPAGE);
  block = memory;
  block->size = size;
  return block;
}

static void tuner_keep_block(TunerBlock *block) {
  tuner_handing_over(block);
  for (int i = 0; i < TUNER_KEPT_BLOCKS; i++) {
    TunerBlock *none = NULL;
    if (atomic_compare_exchange_strong(&tuner_blocks[i], &none, block)) return;
  }
  free(block);
}

__attribute__((destructor)) static void tuner_free_blocks(void) {
  for (int i = 0; i < TUNER_KEPT_BLOCKS; i++) {
    TunerBlock *kept = atomic_exchange(&tuner_blocks[i], NULL);
    if (kept) tuner_took_over(kept);
    free(kept);
  }
}

/* ---- A call ---- */

/* The bytes of the three parts of a call's memory. Each is a multiple of the alignment. */
typedef struct {
  size_t planned, shared, each_share;
} TunerNeeds;

/* The scratch that the running thread has left. `call` is NULL inside a parallel loop. */
typedef struct {
  char *top, *end;
  struct TunerCall *call;
} TunerFrame;

typedef struct TunerCall {
  TunerContext context;
  TunerNeeds needs;
  char *memory;
  TunerBlock *block;
  TunerTeam team;
  TunerFrame frame, *outer_frame;
} TunerCall;

/* Kernels are given no context, so they find it here. */
static _Thread_local TunerFrame *tuner_frame;

/* Returns an error code. If that is 0, `tuner_end` must follow. */
static int tuner_begin(TunerCall *call, const TunerContext *context, TunerNeeds needs) {
  if (!tuner_cpu_suffices()) return TUNER_ERROR_CPU;
  *call = (TunerCall){.needs = needs};
  if (context) call->context = *context;
  if (call->context.threads < 0) return TUNER_ERROR_ARGUMENT;
  if (!call->context.threads) call->context.threads = TUNER_THREADS;
  const size_t size = needs.planned + needs.shared + call->context.threads * needs.each_share;
  if (call->context.memory) {
    if (call->context.memory_bytes < size + TUNER_ALIGNMENT) return TUNER_ERROR_MEMORY;
    call->memory = tuner_aligned(call->context.memory);
  } else {
    if (!(call->block = tuner_take_block(size))) return TUNER_ERROR_MEMORY;
    call->memory = (char *)(call->block + 1);
  }
  char *scratch = call->memory + needs.planned;
  call->frame = (TunerFrame){scratch, scratch + needs.shared, call};
  call->outer_frame = tuner_frame;
  tuner_frame = &call->frame;
  return 0;
}

static int tuner_end(TunerCall *call, int has_failed) {
  tuner_frame = call->outer_frame;
  tuner_dismiss(call->team);
  if (call->block) tuner_keep_block(call->block);
  return has_failed ? TUNER_ERROR_KERNEL : 0;
}

/* An array without elements may be NULL. */
static int tuner_is_unusable(const void *array, size_t bytes, size_t element) {
  return bytes && (!array || (uintptr_t)array % element);
}

/* The array where it lies if an intrinsic can read it there, or else `spare`, with a copy. */
__attribute__((unused)) static char *tuner_staged(char *array, char *spare, size_t copied) {
  return (uintptr_t)array % TUNER_ALIGNMENT ? memcpy(spare, array, copied) : array;
}

/* ---- What kernels call ---- */

typedef struct {
  TunerLoop loop;
  char *scratch;
  size_t each_share;
} TunerLoopWithScratch;

static void tuner_run_share_with_scratch(void *argument, int share) {
  TunerLoopWithScratch *running = argument;
  char *scratch = running->scratch + share * running->each_share;
  TunerFrame frame = {scratch, scratch + running->each_share, NULL}, *outer = tuner_frame;
  tuner_frame = &frame;
  tuner_run_share(&running->loop, share);
  tuner_frame = outer;
}

static int tuner_launch(TunerLambda *lambda, void *closure, int shares) {
  TunerCall *call = tuner_frame->call;
  if (!call) return lambda(0, &(TunerGroup){NULL, 1}, closure);
  const TunerContext *context = &call->context;
  if (!context->parallel_for && !call->team.size) call->team = tuner_hire(context->threads);
  shares = context->parallel_for ? context->threads : call->team.size;
  TunerLoopWithScratch running = {
      {lambda, closure, {NULL, shares}, 0}, call->frame.end, call->needs.each_share};
  if (context->parallel_for) {
    context->parallel_for(context->user, shares, tuner_run_share_with_scratch, &running);
  } else {
    tuner_parallel_for(call->team, tuner_run_share_with_scratch, &running);
  }
  return -atomic_load(&running.loop.has_failed);
}

static void *tuner_take_scratch(int device, int id, uint64_t size, int code, int bits) {
  TunerFrame *frame = tuner_frame;
  char *scratch = frame->top;
  (void)device, (void)id, (void)code, (void)bits;
  if (tuner_round_up(size) > (size_t)(frame->end - scratch)) return NULL;
  frame->top += tuner_round_up(size);
  return scratch;
}

static int tuner_return_scratch(int device, int id, void *scratch) {
  TunerFrame *frame = tuner_frame;
  (void)device, (void)id;
  if ((char *)scratch < frame->top) frame->top = scratch;
  return 0;
}

/* Linking makes these local, so other models and TVM itself may be in the same program. */
int (*__TVMBackendParallelLaunch)(TunerLambda *, void *, int) = tuner_launch;
void *(*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) = tuner_take_scratch;
int (*__TVMBackendFreeWorkspace)(int, int, void *) = tuner_return_scratch;

/* A kernel that raises an error also returns one. */
void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *text) { (void)kind, (void)text; }
void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
  (void)kind, (void)parts, (void)count;
}

/* ---- Calling a kernel ---- */

/* DLTensor and TVMFFIAny, so that building needs no header of TVM's. */
typedef struct {
  void *data;
  int32_t device_type, device_id, rank;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
} TunerTensor;
typedef struct {
  int32_t type;
  uint32_t padding;
  union { int64_t integer; void *pointer; };
} TunerValue;
typedef int TunerKernel(void *self, const TunerValue *values, int32_t count, TunerValue *result);

/* A kernel knows only its largest sizes, so it refuses NULL even for an array that is empty now. */
__attribute__((unused)) static void *tuner_not_null(void *array) {
  static _Alignas(TUNER_ALIGNMENT) char empty[TUNER_ALIGNMENT];
  return array ? array : empty;
}

#define TUNER_INTEGER(value) {1, 0, {.integer = (value)}}
#define TUNER_TENSOR(data, type_code, bits, rank, ...) \
  {7, 0, {.pointer = &(TunerTensor){tuner_not_null(data), 1, 0, rank, type_code, bits, 1, \
                                    (int64_t[]){__VA_ARGS__}, NULL, 0}}}
