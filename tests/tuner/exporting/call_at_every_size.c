/* Calls a ranged matmul with arrays of exactly each size. Returns 0 if all is as its header says. */
#include <stdlib.h>

#include "dense.h"

static float *filled(int64_t count, float value) {
  float *array = malloc((size_t)count * sizeof *array);
  for (int64_t i = 0; i < count; i++) array[i] = value;
  return array;
}

int main(void) {
  float *b = filled(DENSE_B_ELEMENTS, 2);
  int wrong = 0;
  for (int m = DENSE_M_MIN; m <= DENSE_M_MAX; m++) {
    float *a = filled(DENSE_A_ELEMENTS(m), (float)m), *out = filled(DENSE_OUT_ELEMENTS(m), -1);
    wrong |= dense(m, a, b, out) != DENSE_OK;
    for (int64_t i = 0; i < DENSE_OUT_ELEMENTS(m); i++) wrong |= out[i] != (float)(m * 2 * 32);
    wrong |= dense(DENSE_M_MAX + 1, a, b, out) != DENSE_ERROR_SIZE;
    wrong |= dense(DENSE_M_MIN - 1, a, b, out) != DENSE_ERROR_SIZE;
    free(a), free(out);
  }
  free(b);
  return wrong;
}
