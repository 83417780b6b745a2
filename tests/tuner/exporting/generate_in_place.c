/* A prompt and some steps of the tiny decoder, in place and through the plain function. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "decoder.h"

enum { CACHES = 4, HEADS = 2, DEPTH = 16, PROMPT = 5, STEPS = 4, LONGEST = PROMPT + STEPS };

static float *floats(size_t count) { return malloc(count * sizeof(float)); }

int main(void) {
  const int64_t ids[LONGEST] = {3, 1, 4, 1, 5, 9, 2, 6, 5};
  float *kept[CACHES], *old[CACHES] = {0}, *now[CACHES];
  for (int c = 0; c < CACHES; c++) kept[c] = floats(DECODER_PRESENT_K0_ELEMENTS(PROMPT, STEPS) + 1) + 1;
  for (int64_t past = 0, seq = PROMPT; past < LONGEST; past += seq, seq = 1) {
    const size_t count = DECODER_LOGITS_ELEMENTS(past, seq);
    float *logits = floats(count), *plain = floats(count);
    for (int c = 0; c < CACHES; c++) now[c] = floats(DECODER_PRESENT_K0_ELEMENTS(past, seq));
    assert(!decoder_in_place(NULL, past, seq, ids + past, kept[0], kept[1], kept[2], kept[3], logits));
    assert(!decoder(past, seq, ids + past, old[0], old[1], old[2], old[3], plain, now[0], now[1], now[2], now[3]));
    assert(!memcmp(logits, plain, count * sizeof(float)));
    for (int c = 0; c < CACHES; c++) {
      for (int row = 0; row < past + seq; row++)
        for (int head = 0; head < HEADS; head++)
          assert(!memcmp(kept[c] + (row * HEADS + head) * DEPTH, now[c] + (head * (past + seq) + row) * DEPTH, DEPTH * sizeof(float)));
      free(old[c]);
      old[c] = now[c];
    }
    free(logits), free(plain);
  }
  for (int c = 0; c < CACHES; c++) free(kept[c] - 1), free(old[c]);
  return 0;
}
