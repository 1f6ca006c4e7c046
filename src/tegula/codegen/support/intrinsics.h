// The intrinsics that are more, or less, than one PTX instruction. `intrinsics.py` generates the others.
//
//| bytes word = 1 u8 | 2 u16 | 4 u32 | 8 uint2 | 16 uint4

//: tg_tensor_map
struct alignas(64) tg_tensor_map { u64 opaque[16]; };

//: tg_shared
extern __shared__ __align__(1024) u8 tg_shared[];

//: tg_unaligned_barriers
// CUDA's barriers of the block, for a kernel in which a warp's lanes may reach them one by one.
static __device__ __forceinline__ int tg_unaligned_count(int holds) {
  int count;
  asm volatile("{.reg .pred p; setp.ne.s32 p, %1, 0; barrier.red.popc.u32 %0, 0, p;}"
               : "=r"(count) : "r"(holds) : "memory");
  return count;
}
#define __syncthreads() __barrier_sync(0)
#define __syncthreads_count(holds) tg_unaligned_count(holds)
#define __syncthreads_or(holds) (tg_unaligned_count(holds) != 0)
#define __syncthreads_and(holds) (tg_unaligned_count(!(holds)) == 0)

//: tg_sync_threads
TG_FN void tg_sync_threads() { __syncthreads(); }

//: tg_sync_threads_${op}
//| op = and | or | count
TG_FN int tg_sync_threads_${op}(bool holds) { return __syncthreads_${op}(holds); }

//: tg_sync_warp
TG_FN void tg_sync_warp(u32 lanes) { __syncwarp(lanes); }

//: tg_grid_sync
// A cooperative launch leaves the address of a workspace in two special registers; its second word is a counter.
// The first block adds so much that the top bit flips when the last block arrives, and the rest return to zero.
TG_FN void tg_grid_sync() {
  __syncthreads();
  if (threadIdx.x == 0) {
    u32 high, low;
    asm("mov.u32 %0, %%envreg1; mov.u32 %1, %%envreg2;" : "=r"(high), "=r"(low));
    u32* counter = (u32*)((u64)high << 32 | low) + 1;
    const u32 others = gridDim.x * gridDim.y * gridDim.z - 1;
    const u32 share = blockIdx.x | blockIdx.y | blockIdx.z ? 1 : 0x80000000u - others;
    const u32 before = tg_atomic_add_u32_global_release_gpu(counter, share);
    while ((int)(tg_atomic_load_u32_global_acquire_gpu(counter) ^ before) >= 0) {}
  }
  __syncthreads();
}

//: tg_grid_dependency_${step}
//| step ptx = wait wait | launch launch_dependents
TG_FN void tg_grid_dependency_${step}() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.${ptx};" ::: "memory");
#endif
}

//: tg_shuffle_${mode}
//| mode name = idx - | xor _xor | up _up | down _down
template <class T> TG_FN T tg_shuffle_${mode}(u32 lanes, T value, int lane, int width) {
  return (T)__shfl${name}_sync(lanes, +value, lane, width);
}

//: tg_vote_${mode}
//| mode = any | all
TG_FN bool tg_vote_${mode}(u32 lanes, bool holds) { return __${mode}_sync(lanes, holds); }

//: tg_ballot
TG_FN u32 tg_ballot(u32 lanes, bool holds) { return __ballot_sync(lanes, holds); }

//: tg_match_any
template <class T> TG_FN u32 tg_match_any(u32 lanes, T value) { return __match_any_sync(lanes, +value); }

//: tg_active_mask
TG_FN u32 tg_active_mask() { return __activemask(); }

//: tg_elect
TG_FN bool tg_elect() {
#if __CUDA_ARCH__ >= 900
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
#else
  return threadIdx.x % 32 == 0;
#endif
}

//: tg_dp4a
TG_FN int tg_dp4a(int a, int b, int c) { return __dp4a(a, b, c); }

//: tg_and_xor
// One instruction. Written in C with two constants, it costs ptxas a second one to load the mask each time.
TG_FN u32 tg_and_xor(u32 a, u32 b, u32 c) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

//: tg_widen_e4m3
// The two low bytes as two float16.
TG_FN u32 tg_widen_e4m3(u32 pair) {
#if __CUDA_ARCH__ >= 890
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((u16)pair));
  return halves;
#else
  return tg_f32_to_f16(tg_e4m3_to_f32((e4m3)pair)) | (u32)tg_f32_to_f16(tg_e4m3_to_f32((e4m3)(pair >> 8))) << 16;
#endif
}

//: tg_byte_permute
// A selector's top bit spreads the sign of its byte, which `__byte_perm` would mask off.
TG_FN u32 tg_byte_permute(u32 a, u32 b, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(selector));
  return result;
}

//: tg_computed_here
// Keeps the arithmetic of an address in global memory from sinking to where it is used.
template <class T> TG_FN T* tg_computed_here(T* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

//: tg_move_${bytes}
TG_FN void tg_move_${bytes}(void* to, const void* from) { *(${word}*)to = *(const ${word}*)from; }

//: tg_move_${bytes}_in
// The cast alone does not always keep an access to memory whole. Said of a local array, this would spill it.
TG_FN void tg_move_${bytes}_in(void* to, const void* from) {
  tg_move_${bytes}(to, __builtin_assume_aligned(from, ${bytes}));
}

//: tg_move_${bytes}_out
TG_FN void tg_move_${bytes}_out(void* to, const void* from) {
  tg_move_${bytes}(__builtin_assume_aligned(to, ${bytes}), from);
}

//: tg_zero_${bytes}
TG_FN void tg_zero_${bytes}(void* to) { *(${word}*)to = ${word}{}; }

//: tg_${op}_global_${bytes}_plain
//| op way = load in | store out
TG_FN void tg_${op}_global_${bytes}_plain(void* to, const void* from) { tg_move_${bytes}_${way}(to, from); }

//: tg_load_global_1_${hint}
//| hint = volatile | cv | ca | cg | cs | lu | nc | evict_first | evict_last | evict_normal | no_allocate
TG_FN void tg_load_global_1_${hint}(void* to, const void* from) { *(u8*)to = tg_load_${hint}_u8((const u8*)from); }

//: tg_store_global_1_${hint}
//| hint = volatile | wt | wb | cg | cs | evict_first | evict_last | evict_normal | no_allocate
TG_FN void tg_store_global_1_${hint}(void* to, const void* from) { tg_store_${hint}_u8((u8*)to, *(const u8*)from); }

//: tg_convert_pair_${T}
//| T = f16 | bf16
TG_FN void tg_convert_pair_${T}(void* to, float low, float high) {
  asm("cvt.rn.${T}x2.f32 %0, %1, %2;" : "=r"(*(u32*)to) : "f"(high), "f"(low));
}

//: tg_convert_pair_${T}
//| T = e4m3 | e5m2
TG_FN void tg_convert_pair_${T}(void* to, float low, float high) {
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.satfinite.${T}x2.f32 %0, %1, %2;" : "=h"(*(u16*)to) : "f"(high), "f"(low));
#else
  *(u16*)to = tg_f32_to_${T}(low) | tg_f32_to_${T}(high) << 8;
#endif
}

//: tg_reduce_add_f32_x2
TG_FN void tg_reduce_add_f32_x2(float* to, const float* from) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" :: "l"(to), "f"(from[0]), "f"(from[1]) : "memory");
#else
  tg_red_add_f32_global_relaxed_gpu(to, from[0]);
  tg_red_add_f32_global_relaxed_gpu(to + 1, from[1]);
#endif
}

//: tg_reduce_add_f32_x4
TG_FN void tg_reduce_add_f32_x4(float* to, const float* from) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               :: "l"(to), "f"(from[0]), "f"(from[1]), "f"(from[2]), "f"(from[3]) : "memory");
#else
  tg_reduce_add_f32_x2(to, from);
  tg_reduce_add_f32_x2(to + 2, from + 2);
#endif
}

//: tg_reduce_add_${T}_x2
//| T arch = f16 600 | bf16 900
TG_FN void tg_reduce_add_${T}_x2(${T}* to, const ${T}* from) {
#if __CUDA_ARCH__ >= ${arch}
  asm volatile("red.global.add.noftz.${T}x2 [%0], %1;" :: "l"(to), "r"(*(const u32*)from) : "memory");
#else
  tg_red_add_${T}_global_relaxed_gpu(to, from[0]);
  tg_red_add_${T}_global_relaxed_gpu(to + 1, from[1]);
#endif
}

//: tg_reduce_add_${T}_x4
//| T = f16 | bf16
TG_FN void tg_reduce_add_${T}_x4(${T}* to, const ${T}* from) {
#if __CUDA_ARCH__ >= 900
  const u32* pairs = (const u32*)from;
  asm volatile("red.global.add.noftz.v2.${T}x2 [%0], {%1, %2};" :: "l"(to), "r"(pairs[0]), "r"(pairs[1]) : "memory");
#else
  tg_reduce_add_${T}_x2(to, from);
  tg_reduce_add_${T}_x2(to + 2, from + 2);
#endif
}

//: tg_reduce_add_${T}_x8
//| T = f16 | bf16
TG_FN void tg_reduce_add_${T}_x8(${T}* to, const ${T}* from) {
#if __CUDA_ARCH__ >= 900
  const u32* pairs = (const u32*)from;
  asm volatile("red.global.add.noftz.v4.${T}x2 [%0], {%1, %2, %3, %4};"
               :: "l"(to), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
#else
  tg_reduce_add_${T}_x4(to, from);
  tg_reduce_add_${T}_x4(to + 4, from + 4);
#endif
}

//: tg_to_tf32
TG_FN float tg_to_tf32(float value) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return tg_f32_of_bits(bits);
}

//: tg_mbarrier_wait
TG_FN void tg_mbarrier_wait(const void* barrier, u32 parity) {
#if __CUDA_ARCH__ >= 900
  asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}"
#else
  asm volatile("{.reg .pred p; again: mbarrier.test_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}"
#endif
               :: "r"(tg_shared_address(barrier)), "r"(parity) : "memory");
}

//: tg_fence_${what}
//| what ptx = barrier_init mbarrier_init.release.cluster | proxy_async proxy.async.shared::cta
//| what ptx = proxy_async_global proxy.async.global
TG_FN void tg_fence_${what}() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.${ptx};" ::: "memory");
#endif
}

//: tg_describe_matrix
// The fields: the address in bits 0-13, the leading offset in 16-29, the stride in 32-45 and the swizzle in 62-63.
TG_FN u64 tg_describe_matrix(const void* start, u64 fields) {
  u32 low = (u32)fields | (tg_shared_address(start) & 0x3ffff) >> 4;
  // Made anew for each product. Or else the compiler keeps each instruction's descriptor in two registers throughout.
  asm volatile("" : "+r"(low));
  return fields >> 32 << 32 | low;
}
