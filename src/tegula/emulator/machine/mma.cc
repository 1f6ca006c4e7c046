// Matrices spread over a warp, in the layouts of the PTX manual: `ldmatrix`, `stmatrix` and `mma`.
//
// In every one of them the lanes form eight groups of four. A group shares a row, and its lanes take turns along it.

#include "machine.h"

namespace {

constexpr u32 MOST_DEPTH = 32;

// Sixteen rows of A. Register r of a lane is in its group's row, 8 lower if r is odd, and 16 bytes on for each pair.
using Rows = float[16][MOST_DEPTH];

void gather_rows(Rows rows, u32 lane, const u8* registers, u32 count, const Type& type) {
  const u32 packed = 4 / type.bytes;
  for (u32 r = 0; r < count; ++r)
    for (u32 e = 0; e < packed; ++e)
      rows[lane / 4 + r % 2 * 8][(r / 2 * 4 + lane % 4) * packed + e] = type.decode(registers + 4 * r + e * type.bytes);
}

// Eight columns of a product. `b` points at the first of them in a row-major matrix `pitch` wide.
using Eight = float __attribute__((vector_size(32), aligned(4)));

void multiply(Eight (&product)[16], const Rows a, const float* b, u32 pitch, u32 depth) {
  for (u32 row = 0; row < 16; row += 4) {
    Eight first = {}, second = {}, third = {}, fourth = {};
    for (u32 k = 0; k < depth; ++k) {
      const Eight line = *reinterpret_cast<const Eight*>(b + k * pitch);
      first += a[row][k] * line;
      second += a[row + 1][k] * line;
      third += a[row + 2][k] * line;
      fourth += a[row + 3][k] * line;
    }
    product[row] = first;
    product[row + 1] = second;
    product[row + 2] = third;
    product[row + 3] = fourth;
  }
}

// A lane holds two neighbours in its group's row, and then the two that lie 8 rows lower.
void scatter(const Eight (&product)[16], u32 lane, u8* accumulators, const Type& type, bool keep,
             bool saturates = false) {
  for (u32 e = 0; e < 4; ++e) {
    const float sum = product[lane / 4 + e / 2 * 8][lane % 4 * 2 + e % 2];
    if (saturates) add_saturating(accumulators + e * type.bytes, sum);
    else accumulate(type, accumulators + e * type.bytes, sum, keep);
  }
}

struct Mma {
  u32 words;
  bool saturates;
  const Type *c_type, *a_type, *b_type;
  u8* c;
  const u8 *a, *b;
};

void run_mma(Warp& warp, u32 lanes) {
  require_whole_warp(warp, lanes);
  const Mma& shape = warp.operands<Mma>(0);
  const u32 bytes = shape.b_type->bytes, packed = 4 / bytes;
  Rows a;
  float b[MOST_DEPTH][8];
  for (u32 lane = 0; lane < 32; ++lane) {
    const Mma& own = warp.operands<Mma>(lane);
    gather_rows(a, lane, own.a, 2 * shape.words, *shape.a_type);
    for (u32 r = 0; r < shape.words; ++r)
      for (u32 e = 0; e < packed; ++e)
        b[(r * 4 + lane % 4) * packed + e][lane / 4] = shape.b_type->decode(own.b + 4 * r + e * bytes);
  }
  Eight product[16];
  multiply(product, a, b[0], 8, shape.words * 4 * packed);
  for (u32 lane = 0; lane < 32; ++lane)
    scatter(product, lane, warp.operands<Mma>(lane).c, *shape.c_type, true, shape.saturates);
  wake_lanes(warp, lanes);
}

// Lane 8m + i gives the address of row i of matrix m, which is 16 bytes, and register m of every lane holds two of
// its elements.
struct MatrixMove {
  u32 count;
  bool transposed, stores;
  u8 *row, *registers;
  int site;
};

// Each row counts as accessed by the lane that gave its address. The instruction orders nothing between lanes.
void move_matrices(Warp& warp, u32 lanes) {
  require_whole_warp(warp, lanes);
  const MatrixMove& shape = warp.operands<MatrixMove>(0);
  for (u32 owner = 0; owner < 8 * shape.count; ++owner) {
    const Thread& thread = warp.lanes[owner];
    u8* row = warp.operands<MatrixMove>(owner).row;
    if (tracking && !shape.stores)
      note_read(thread, *thread.block, shared_offset(row), 16, thread.stamp(shape.site, READ));
    u8 gathered[16];
    for (u32 column = 0, i = owner % 8; column < 8; ++column) {
      const u32 along = shape.transposed ? i : column, group = shape.transposed ? column : i;
      u8* held = warp.operands<MatrixMove>(group * 4 + along / 2).registers + owner / 8 * 4 + along % 2 * 2;
      if (shape.stores) memcpy(gathered + 2 * column, held, 2);
      else memcpy(held, row + 2 * column, 2);
    }
    if (shape.stores) store_shared(thread, row, gathered, 16, thread.stamp(shape.site, WRITE));
  }
  wake_lanes(warp, lanes);
}

void join_matrix_move(u32 count, bool transposed, bool stores, tg_place row, u8* registers) {
  u8* address = current->lane() < 8 * count ? resolve(row, 16, 16, stores ? "writes" : "reads") : nullptr;
  MatrixMove own{count, transposed, stores, address, registers, row.site};
  converge(ALL_LANES, "the rest of the warp to move a matrix", move_matrices, &own);
}

}  // namespace

void tg_model_ldmatrix(int count, bool transposed, tg_place to, tg_place row) {
  join_matrix_move(count, transposed, false, row, prepare_store(to, 4 * count));
}

void tg_model_stmatrix(int count, bool transposed, tg_place row, tg_place from) {
  join_matrix_move(count, transposed, true, row, const_cast<u8*>(load(from, 4 * count)));
}

void tg_model_mma(int words, const char* c_type, const char* a_type, const char* b_type, bool saturates, tg_place c,
                  tg_place a, tg_place b) {
  const Type& sums = type_named(c_type);
  Mma own{u32(words),
          saturates,
          &sums,
          &type_named(a_type),
          &type_named(b_type),
          prepare_store(c, 4 * sums.bytes),
          load(a, 8 * words),
          load(b, 4 * words)};
  converge(ALL_LANES, "the rest of the warp to multiply matrices", run_mma, &own);
}
