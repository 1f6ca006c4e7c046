// The pieces of a matrix product, in the vector extensions that GCC and Clang share.
//| T = f32 | f64 | u32 | u64
//| lanes = 2 | 4 | 8 | 16

//: tg_${T}x${lanes}
typedef ${T} tg_${T}x${lanes} __attribute__((vector_size(${lanes} * sizeof(${T})), aligned(1), may_alias));

//: TG_PRODUCT TG_FUSE
// Vectors have no `fma`, so a product asks the compiler to fuse its terms. Drafts share products that are built apart.
#ifndef TG_LINKAGE
#define TG_LINKAGE static
#endif
#ifdef __clang__
#define TG_PRODUCT TG_LINKAGE __attribute__((noinline))
#define TG_FUSE _Pragma("STDC FP_CONTRACT ON")
#else
#define TG_PRODUCT TG_LINKAGE __attribute__((noinline, optimize("fp-contract=fast", "no-strict-aliasing")))
#define TG_FUSE
#endif

//: TG_ADD_TERMS
// One step of a product's depth.
#define TG_ADD_TERMS(T, rows, vectors)                                                        \
  _Pragma("GCC unroll 8") for (int i = 0; i < rows; ++i) {                                    \
    const T factor = ((const T*)a)[i * a_row + k * a_step];                                   \
    const Vector* row = (const Vector*)((const T*)b + k * b_row);                             \
    _Pragma("GCC unroll 4") for (int j = 0; j < vectors; ++j) sums[i][j] += factor * row[j];  \
  }

//: tg_product_${T}x${lanes}_${rows}x${vectors}
//| rows = 1 | 2 | 3 | 4 | 5 | 6 | 7 | 8
//| vectors = 1 | 2 | 3 | 4
// One block of `c`, which stays in registers for the whole depth of the product.
TG_PRODUCT void tg_product_${T}x${lanes}_${rows}x${vectors}(
    void* c, i64 c_row, const void* a, i64 a_row, i64 a_step, const void* b, i64 b_row, int depth, bool accumulate)
#ifdef TG_DRAFT
;
#else
{
  TG_FUSE
  typedef tg_${T}x${lanes} Vector;
  Vector sums[${rows}][${vectors}];
#pragma GCC unroll 8
  for (int i = 0; i < ${rows}; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < ${vectors}; ++j) sums[i][j] = accumulate ? ((Vector*)((${T}*)c + i * c_row))[j] : (Vector){0};
  }
#pragma GCC unroll 8
  for (int i = ${rows}; i < 2 * ${rows}; ++i) {  // the next call's block, whose loads would hold up its first sums
#pragma GCC unroll 4
    for (int j = 0; j < ${vectors} * sizeof(Vector); j += 64) __builtin_prefetch((char*)((${T}*)c + i * c_row) + j, 1);
  }
  int k = 0;
  if (__builtin_constant_p(depth)) {  // GCC spills the sums if it unrolls a loop of unknown length
#pragma GCC unroll 4
    for (; k < depth / 4 * 4; ++k) TG_ADD_TERMS(${T}, ${rows}, ${vectors})
  }
#pragma GCC unroll 1
  for (; k < depth; ++k) TG_ADD_TERMS(${T}, ${rows}, ${vectors})
#pragma GCC unroll 8
  for (int i = 0; i < ${rows}; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < ${vectors}; ++j) ((Vector*)((${T}*)c + i * c_row))[j] = sums[i][j];
  }
}
#endif

//: TG_SHUFFLE
#ifdef __clang__
#define TG_SHUFFLE __builtin_shufflevector
#else
#define TG_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (__typeof__(a)){__VA_ARGS__})
#endif

//: tg_transpose_8x8
// Of 32-bit elements. Each round interleaves the first four rows with the last four.
static __attribute__((noinline)) void tg_transpose_8x8(void* to, i64 to_row, const void* from, i64 from_row) {
  tg_u32x8 rows[4][8];
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) rows[0][i] = *(const tg_u32x8*)((const u32*)from + i * from_row);
#pragma GCC unroll 12
  for (int step = 0; step < 12; ++step) {
    const int turn = step / 4, i = step % 4;
    rows[turn + 1][2 * i] = TG_SHUFFLE(rows[turn][i], rows[turn][i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
    rows[turn + 1][2 * i + 1] = TG_SHUFFLE(rows[turn][i], rows[turn][i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
  }
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) *(tg_u32x8*)((u32*)to + i * to_row) = rows[3][i];
}
