// Qualified and atomic accesses on the GPU.
//
// Sequential consistency is a fence before an acquire-release access. A load has no release half, and a store no
// acquire half.
//| order update read write fence = relaxed relaxed relaxed relaxed 0 | acquire acquire acquire relaxed 0
//| order update read write fence = release release relaxed release 0 | acq_rel acq_rel acquire release 0
//| order update read write fence = seq_cst acq_rel acquire release 1
//| reach = cta | gpu | sys
//| space p = global l | shared r
//| T type r word = bool u8 h u16 | i8 u8 h u16 | u8 u8 h u16 | e4m3 u8 h u16 | e5m2 u8 h u16 | e8m0 u8 h u16
//| T type r word = i16 u16 h u16 | u16 u16 h u16 | f16 u16 h u16 | bf16 u16 h u16 | f32 f32 f f32 | f64 f64 d f64
//| T type r word = i32 s32 r i32 | u32 u32 r u32 | i64 s64 l i64 | u64 u64 l u64

//: tg_global_address
TG_FN u64 tg_global_address(const void* pointer) { return (u64)pointer; }

//: tg_shared_address
TG_FN u32 tg_shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

//: tg_order_${reach}
TG_FN void tg_order_${reach}(bool sequential) {
  if (sequential) asm volatile("fence.sc.${reach};" ::: "memory");
}

//: tg_load_${hint}_${T}
//| hint level = ca - | cg - | cs - | lu - | cv - | nc - | evict_first L1:: | evict_last L1:: | evict_normal L1::
//| hint level = no_allocate L1::
TG_FN ${T} tg_load_${hint}_${T}(const ${T}* from) {
  ${word} value;
  asm volatile("ld.global.${level}${hint}.${type} %0, [%1];" : "=${r}"(value) : "l"(from) : "memory");
  return (${T})value;
}

//: tg_store_${hint}_${T}
//| hint level = wb - | cg - | cs - | wt - | evict_first L1:: | evict_last L1:: | evict_normal L1:: | no_allocate L1::
TG_FN void tg_store_${hint}_${T}(${T}* to, ${T} value) {
  asm volatile("st.global.${level}${hint}.${type} [%0], %1;" :: "l"(to), "${r}"((${word})value) : "memory");
}

//: tg_store_nibble_atomic
TG_FN void tg_store_nibble_atomic(u8* pair, int half, int value) {
  const int offset = (int)((u64)pair & 3), shift = 8 * offset + 4 * half;
  atomicAnd((u32*)(pair - offset), ~(15u << shift));
  atomicOr((u32*)(pair - offset), (value & 15u) << shift);
}

//: tg_atomic_load_u${N}_${space}_${order}_${reach}
//| N r word = 8 h u16 | 16 h u16 | 32 r u32 | 64 l u64
TG_FN u${N} tg_atomic_load_u${N}_${space}_${order}_${reach}(const void* place) {
  ${word} value;
  tg_order_${reach}(${fence});
  asm volatile("ld.${read}.${reach}.${space}.b${N} %0, [%1];"
               : "=${r}"(value) : "${p}"(tg_${space}_address(place)) : "memory");
  return (u${N})value;
}

//: tg_atomic_store_${T}_${space}_${order}_${reach}
TG_FN void tg_atomic_store_${T}_${space}_${order}_${reach}(void* place, ${T} value) {
  tg_order_${reach}(${fence});
  asm volatile("st.${write}.${reach}.${space}.${type} [%0], %1;"
               :: "${p}"(tg_${space}_address(place)), "${r}"((${word})value) : "memory");
}

//: tg_atomic_cas_u${N}_${space}_${order}_${reach}
//| N r = 16 h | 32 r | 64 l
TG_FN u${N} tg_atomic_cas_u${N}_${space}_${order}_${reach}(void* place, u${N} expected, u${N} value) {
  u${N} old;
  tg_order_${reach}(${fence});
  asm volatile("atom.${space}.${reach}.${update}.cas.b${N} %0, [%1], %2, %3;"
               : "=${r}"(old) : "${p}"(tg_${space}_address(place)), "${r}"(expected), "${r}"(value) : "memory");
  return old;
}

//: tg_atomic_cas_u8_${space}_${order}_${reach}
TG_FN u8 tg_atomic_cas_u8_${space}_${order}_${reach}(void* place, u8 expected, u8 value) {
  const int offset = (int)((u64)place & 3), shift = 8 * offset;
  u32 others = 0;
  while (true) {
    const u32 seen = tg_atomic_cas_u32_${space}_${order}_${reach}(
        (u8*)place - offset, others | (u32)expected << shift, others | (u32)value << shift);
    const u32 rest = seen & ~(255u << shift);
    if (rest == others || (u8)(seen >> shift) != expected) return (u8)(seen >> shift);
    others = rest;
  }
}

//: tg_atomic_${op}_${space}_${order}_${reach}
//| op T ptx r = add_u32 u32 add.u32 r | add_u64 u64 add.u64 l | add_f32 f32 add.f32 f | add_f64 f64 add.f64 d
//| op T ptx r = min_i32 i32 min.s32 r | min_u32 u32 min.u32 r | min_i64 i64 min.s64 l | min_u64 u64 min.u64 l
//| op T ptx r = max_i32 i32 max.s32 r | max_u32 u32 max.u32 r | max_i64 i64 max.s64 l | max_u64 u64 max.u64 l
//| op T ptx r = and_u32 u32 and.b32 r | and_u64 u64 and.b64 l | or_u32 u32 or.b32 r | or_u64 u64 or.b64 l
//| op T ptx r = xor_u32 u32 xor.b32 r | xor_u64 u64 xor.b64 l | add_f16 f16 add.noftz.f16 h
//| op T ptx r = exchange_u32 u32 exch.b32 r | exchange_u64 u64 exch.b64 l
TG_FN ${T} tg_atomic_${op}_${space}_${order}_${reach}(void* place, ${T} value) {
  ${T} old;
  tg_order_${reach}(${fence});
  asm volatile("atom.${space}.${reach}.${update}.${ptx} %0, [%1], %2;"
               : "=${r}"(old) : "${p}"(tg_${space}_address(place)), "${r}"(value) : "memory");
  return old;
}

//: tg_red_${op}_${space}_${order}_${reach}
//| op T ptx r = add_u32 u32 add.u32 r | add_u64 u64 add.u64 l | add_f32 f32 add.f32 f | add_f64 f64 add.f64 d
//| op T ptx r = min_i32 i32 min.s32 r | min_u32 u32 min.u32 r | min_i64 i64 min.s64 l | min_u64 u64 min.u64 l
//| op T ptx r = max_i32 i32 max.s32 r | max_u32 u32 max.u32 r | max_i64 i64 max.s64 l | max_u64 u64 max.u64 l
//| op T ptx r = and_u32 u32 and.b32 r | and_u64 u64 and.b64 l | or_u32 u32 or.b32 r | or_u64 u64 or.b64 l
//| op T ptx r = xor_u32 u32 xor.b32 r | xor_u64 u64 xor.b64 l | add_f16 f16 add.noftz.f16 h
TG_FN void tg_red_${op}_${space}_${order}_${reach}(void* place, ${T} value) {
  asm volatile("red.${space}.${reach}.${update}.${ptx} [%0], %1;"
               :: "${p}"(tg_${space}_address(place)), "${r}"(value) : "memory");
}

//: tg_atomic_add_bf16_${space}_${order}_${reach}
TG_FN bf16 tg_atomic_add_bf16_${space}_${order}_${reach}(void* place, bf16 value) {
  bf16 old;
#if __CUDA_ARCH__ >= 900
  tg_order_${reach}(${fence});
  asm volatile("atom.${space}.${reach}.${update}.add.noftz.bf16 %0, [%1], %2;"
               : "=h"(old) : "${p}"(tg_${space}_address(place)), "h"(value) : "memory");
#else
  bf16 seen = *(volatile bf16*)place;
  do {
    old = seen;
    const bf16 sum = tg_f32_to_bf16(tg_bf16_to_f32(old) + tg_bf16_to_f32(value));
    seen = tg_atomic_cas_u16_${space}_${order}_${reach}(place, old, sum);
  } while (seen != old);
#endif
  return old;
}

//: tg_red_add_bf16_${space}_${order}_${reach}
TG_FN void tg_red_add_bf16_${space}_${order}_${reach}(void* place, bf16 value) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.${space}.${reach}.${update}.add.noftz.bf16 [%0], %1;"
               :: "${p}"(tg_${space}_address(place)), "h"(value) : "memory");
#else
  tg_atomic_add_bf16_${space}_${order}_${reach}(place, value);
#endif
}
