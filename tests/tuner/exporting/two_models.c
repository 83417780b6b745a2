/* A user's program with two exports in it: `net`, whose constants the caller gives, and `mini`.
   It is C and C++ alike, and ends with 0 if all that the headers promise holds. */
#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "mini.h"
#include "net.h"

#define REQUIRE(condition) \
  if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)

enum { C = 16, SIDE = 14, CALLERS = 4 };
static float *x, *w, wanted[NET_OUT_ELEMENTS];

/* Exactly as large as needed, and aligned to no vector. */
static float *floats(size_t count) { return (float *)malloc((count + 1) * sizeof(float)) + 1; }

static void convolve(void) {
  for (int i = 0; i < NET_OUT_ELEMENTS; i++) {
    const int row = i / SIDE % SIDE, column = i % SIDE;
    for (int tap = 0; tap < 9 * C; tap++) {
      const int r = row + tap / 3 % 3 - 1, s = column + tap % 3 - 1;
      if (r < 0 || s < 0 || r >= SIDE || s >= SIDE) continue;
      wanted[i] += x[(tap / 9 * SIDE + r) * SIDE + s] * w[i / SIDE / SIDE * 9 * C + tap];
    }
  }
}

static void require_right(const net_context *context) {
  float *y = floats(NET_OUT_ELEMENTS);
  REQUIRE((context ? net_with(context, x, w, y) : net(x, w, y)) == NET_OK);
  for (int i = 0; i < NET_OUT_ELEMENTS; i++) REQUIRE(fabsf(y[i] - wanted[i]) < 0.01f);
  free(y - 1);
}

static void *call_both(void *unused) {
  float sum[MINI_OUT_ELEMENTS];
  for (int turn = 0; turn < 20; turn++) {
    require_right(NULL);
    REQUIRE(mini(x, x + 1, sum) == MINI_OK);
    for (int i = 0; i < MINI_OUT_ELEMENTS; i++) REQUIRE(sum[i] == x[i] + x[i + 1]);
  }
  return unused;
}

static void backwards(void *loops, int count, void (*body)(void *, int), void *closure) {
  REQUIRE(count == 5);
  ++*(int *)loops;
  while (count--) body(closure, count);
}

#ifdef COUNT_ALLOCATIONS
static int allocations;
int __real_posix_memalign(void **memory, size_t alignment, size_t size);
int __wrap_posix_memalign(void **memory, size_t alignment, size_t size) {
  return allocations++ ? __real_posix_memalign(memory, alignment, size) : 12;
}
#endif

static void own_everything(void) {
  static net_context context;
  int loops = 0;
  char *memory = (char *)malloc(1 + NET_MEMORY_BYTES(5)), *packed = (char *)malloc(1 + NET_PACKED_BYTES);
  context.memory = memory + 1;
  context.memory_bytes = net_memory_bytes(5);
  context.threads = 5;
  context.parallel_for = backwards;
  context.user = &loops;
  require_right(&context);
  REQUIRE(loops > 0);
  REQUIRE(net_pack(&context, w, packed + 1) == NET_OK);
  context.packed = packed + 1;
  memset(context.memory, 0xFF, context.memory_bytes);
  require_right(&context);
  context.memory_bytes--;
  REQUIRE(net_with(&context, x, w, wanted) == NET_ERROR_MEMORY);
  context.threads = -1;
  REQUIRE(net_with(&context, x, w, wanted) == NET_ERROR_ARGUMENT);
  free(memory);
  free(packed);
}

int main(void) {
  x = floats(NET_X_ELEMENTS), w = floats(NET_W_ELEMENTS);
  for (int i = 0; i < NET_X_ELEMENTS; i++) x[i] = (float)(i * 7 % 11 - 5);
  for (int i = 0; i < NET_W_ELEMENTS; i++) w[i] = (float)(i * 5 % 7 - 3);
  convolve();
  own_everything();
#ifdef COUNT_ALLOCATIONS
  REQUIRE(allocations == 0 && net(x, w, wanted) == NET_ERROR_MEMORY);
  require_right(NULL);
  require_right(NULL);
  REQUIRE(allocations == 2);
#endif
  REQUIRE(net(NULL, w, wanted) == NET_ERROR_ARGUMENT);
  REQUIRE(net((float *)((char *)x + 1), w, wanted) == NET_ERROR_ARGUMENT);
  REQUIRE(strstr(net_status_text(NET_ERROR_ARGUMENT), "NULL"));

  pthread_t callers[CALLERS];
  for (int i = 0; i < CALLERS; i++) pthread_create(&callers[i], NULL, call_both, NULL);
  for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
#ifdef FORK
  int status;
  if (!fork()) call_both(NULL), exit(0);
  REQUIRE(wait(&status) > 0 && status == 0);
#endif
  free(x - 1), free(w - 1);
  return 0;
}
