/* A driver for examples/dma_conv_vectors.toml. Arrays stand for the memories, so that it runs
   anywhere. Every index, size, stride and padding counts vectors. */
#include <assert.h>
#include <stdint.h>
#include <string.h>

typedef void *VTACommandHandle;
typedef struct { float lane[8]; } vector;
enum { WEIGHTS = 1, INPUT = 2, OUTPUT = 4 };

static vector input[1024], weights[2048];
static float accumulator[4096];
static int queue;

VTACommandHandle VTATLSCommandHandle(void) { return &queue; }

void VTASynchronize(VTACommandHandle handle, uint32_t wait_cycles) {
  assert(handle == &queue && wait_cycles);
}

void VTALoadBuffer2D(VTACommandHandle handle, void *base, uint32_t offset, uint32_t x_size,
                     uint32_t y_size, uint32_t x_stride, uint32_t x_pad_before,
                     uint32_t y_pad_before, uint32_t x_pad_after, uint32_t y_pad_after,
                     uint32_t sram_index, uint32_t memory) {
  assert(handle == &queue && (memory == INPUT || memory == WEIGHTS));
  vector *const box = (memory == INPUT ? input : weights) + sram_index;
  const uint32_t pitch = x_pad_before + x_size + x_pad_after;
  memset(box, 0, sizeof *box * pitch * (y_pad_before + y_size + y_pad_after));
  for (uint32_t y = 0; y < y_size; ++y)
    memcpy(box + (y_pad_before + y) * pitch + x_pad_before, (vector *)base + offset + y * x_stride,
           sizeof *box * x_size);
}

void VTAStoreBuffer2D(VTACommandHandle handle, uint32_t sram_index, uint32_t memory, void *base,
                      uint32_t offset, uint32_t x_size, uint32_t y_size, uint32_t x_stride) {
  assert(handle == &queue && memory == OUTPUT);
  for (uint32_t y = 0; y < y_size; ++y)
    memcpy((float *)base + offset + y * x_stride, accumulator + sram_index + y * x_size,
           sizeof(float) * x_size);
}

void engine_dot(uint32_t out, uint32_t a, uint32_t stride, uint32_t b) {
  float sum = 0;
  for (uint32_t row = 0; row < 3; ++row)
    for (uint32_t column = 0; column < 3; ++column, ++b)
      for (int channel = 0; channel < 8; ++channel)
        sum += input[a + row * stride + column].lane[channel] * weights[b].lane[channel];
  accumulator[out] += sum;
}

void engine_zero(uint32_t out) { memset(accumulator + out, 0, 16 * sizeof(float)); }
