/* The driver of the preset gemmini-rocc. It needs no header of Gemmini's, and can be built beside
 * one. Each function is one RoCC command, and a matmul is two. */
#include <string.h>

#include "driver.h"

/* Define these two to send the commands elsewhere, such as to a functional model. */
#ifndef GEMMINI_ROCC_COMMAND
#ifndef __riscv
#error "Gemmini's commands are RISC-V instructions: compile for riscv64, or define GEMMINI_ROCC_COMMAND"
#endif
/* The opcode custom-3, with two source registers and no result. */
#define GEMMINI_ROCC_COMMAND(number, first, second)                                    \
  __asm__ volatile(".insn r 0x7b, 3, %2, x0, %0, %1"                                   \
                   :                                                                   \
                   : "r"((uint64_t)(first)), "r"((uint64_t)(second)), "i"(number)      \
                   : "memory")
#define GEMMINI_ROCC_FENCE() __asm__ volatile("fence" ::: "memory")
#endif

enum {
  GEMMINI_ROCC_CONFIG = 0,
  GEMMINI_ROCC_MVIN2 = 1,
  GEMMINI_ROCC_MVIN = 2,
  GEMMINI_ROCC_MVOUT = 3,
  GEMMINI_ROCC_COMPUTE_NEW = 4,
  GEMMINI_ROCC_COMPUTE_SAME = 5,
  GEMMINI_ROCC_PRELOAD = 6,
  GEMMINI_ROCC_FLUSH = 7,
  GEMMINI_ROCC_MVIN3 = 14
};

#define GEMMINI_ROCC_NOTHING 0xffffffffu
#define GEMMINI_ROCC_AT(value, bit) ((uint64_t)(value) << (bit))

static uint64_t gemmini_rocc_operand(uint32_t address, uint32_t columns, uint32_t rows) {
  return address | GEMMINI_ROCC_AT(columns, 32) | GEMMINI_ROCC_AT(rows, 48);
}

static uint32_t gemmini_rocc_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

/* The fence makes what the host has written visible to the DMA. */
void gemmini_rocc_flush(void) {
  GEMMINI_ROCC_FENCE();
  GEMMINI_ROCC_COMMAND(GEMMINI_ROCC_FLUSH, 0, 0);
}

void gemmini_rocc_fence(void) { GEMMINI_ROCC_FENCE(); }

/* Weight-stationary, with no transposition, and sums in consecutive rows. */
void gemmini_rocc_config_ex(uint32_t a_stride) {
  const uint64_t mode = GEMMINI_ROCC_AT(1, 2) | GEMMINI_ROCC_AT(a_stride, 16) |
                        GEMMINI_ROCC_AT(gemmini_rocc_bits(1), 32);
  GEMMINI_ROCC_COMMAND(GEMMINI_ROCC_CONFIG, mode, GEMMINI_ROCC_AT(1, 48));
}

void gemmini_rocc_matmul(uint32_t out, uint32_t a, uint32_t b, uint32_t rows, uint32_t columns,
                         uint32_t depth, uint32_t new_weights) {
  const uint64_t weights = gemmini_rocc_operand(new_weights ? b : GEMMINI_ROCC_NOTHING, columns, depth);
  const uint64_t input = gemmini_rocc_operand(a, depth, rows);
  const uint64_t no_bias = gemmini_rocc_operand(GEMMINI_ROCC_NOTHING, columns, rows);
  GEMMINI_ROCC_COMMAND(GEMMINI_ROCC_PRELOAD, weights, gemmini_rocc_operand(out, columns, rows));
  if (new_weights)
    GEMMINI_ROCC_COMMAND(GEMMINI_ROCC_COMPUTE_NEW, input, no_bias);
  else
    GEMMINI_ROCC_COMMAND(GEMMINI_ROCC_COMPUTE_SAME, input, no_bias);
}

/* For the load with this number. Each row of main memory is one pixel. */
static void gemmini_rocc_config_load(uint32_t number, uint32_t stride, uint32_t tile_stride,
                                     uint32_t narrow, float scale) {
  const uint64_t mode = 1 | GEMMINI_ROCC_AT(narrow, 2) | GEMMINI_ROCC_AT(number, 3) |
                        GEMMINI_ROCC_AT(1, 8) | GEMMINI_ROCC_AT(tile_stride, 16) |
                        GEMMINI_ROCC_AT(gemmini_rocc_bits(scale), 32);
  GEMMINI_ROCC_COMMAND(GEMMINI_ROCC_CONFIG, mode, stride);
}

void gemmini_rocc_config_mvin(uint32_t src_stride_bytes, uint32_t tile_stride) {
  gemmini_rocc_config_load(0, src_stride_bytes, tile_stride, 0, 1);
}

void gemmini_rocc_config_mvin2(uint32_t src_stride_bytes, uint32_t tile_stride) {
  gemmini_rocc_config_load(1, src_stride_bytes, tile_stride, 0, 1);
}

void gemmini_rocc_config_mvin3(uint32_t src_stride_bytes, uint32_t tile_stride, uint32_t narrow,
                               float scale) {
  gemmini_rocc_config_load(2, src_stride_bytes, tile_stride, narrow, scale);
}

void gemmini_rocc_mvin(const void *src, uint32_t dst, uint32_t columns, uint32_t rows) {
  GEMMINI_ROCC_COMMAND(GEMMINI_ROCC_MVIN, (uintptr_t)src, gemmini_rocc_operand(dst, columns, rows));
}

void gemmini_rocc_mvin2(const void *src, uint32_t dst, uint32_t columns, uint32_t rows) {
  GEMMINI_ROCC_COMMAND(GEMMINI_ROCC_MVIN2, (uintptr_t)src, gemmini_rocc_operand(dst, columns, rows));
}

void gemmini_rocc_mvin3(const void *src, uint32_t dst, uint32_t columns, uint32_t rows) {
  GEMMINI_ROCC_COMMAND(GEMMINI_ROCC_MVIN3, (uintptr_t)src, gemmini_rocc_operand(dst, columns, rows));
}

void gemmini_rocc_config_mvout(uint32_t dst_stride_bytes, float scale, uint32_t relu,
                               uint32_t pool_size, uint32_t pool_stride, uint32_t pool_top,
                               uint32_t pool_left, uint32_t pool_rows, uint32_t pool_columns,
                               uint32_t pool_pitch, uint32_t image_rows, uint32_t image_columns) {
  const uint64_t window = GEMMINI_ROCC_AT(pool_stride, 4) | GEMMINI_ROCC_AT(pool_size, 6) |
                          GEMMINI_ROCC_AT(pool_top, 8) | GEMMINI_ROCC_AT(pool_left, 10);
  const uint64_t sizes = GEMMINI_ROCC_AT(pool_pitch, 24) | GEMMINI_ROCC_AT(pool_rows, 32) |
                         GEMMINI_ROCC_AT(pool_columns, 40) | GEMMINI_ROCC_AT(image_rows, 48) |
                         GEMMINI_ROCC_AT(image_columns, 56);
  GEMMINI_ROCC_COMMAND(GEMMINI_ROCC_CONFIG, 2 | GEMMINI_ROCC_AT(relu, 2) | window | sizes,
                       dst_stride_bytes | GEMMINI_ROCC_AT(gemmini_rocc_bits(scale), 32));
}

void gemmini_rocc_mvout(void *dst, uint32_t src, uint32_t columns, uint32_t rows) {
  GEMMINI_ROCC_COMMAND(GEMMINI_ROCC_MVOUT, (uintptr_t)dst, gemmini_rocc_operand(src, columns, rows));
}
