// Qualified and atomic accesses on the host, where cache hints, state spaces and reaches mean nothing.
//
// A load has no release half, and a store no acquire half.
//| order update read write = relaxed RELAXED RELAXED RELAXED | acquire ACQUIRE ACQUIRE RELAXED
//| order update read write = release RELEASE RELAXED RELEASE | acq_rel ACQ_REL ACQUIRE RELEASE
//| order update read write = seq_cst SEQ_CST SEQ_CST SEQ_CST
//| reach = cta | gpu | sys
//| space = global | shared
//| T = bool | i8 | u8 | i16 | u16 | i32 | u32 | i64 | u64 | f16 | bf16 | f32 | f64 | e4m3 | e5m2 | e8m0
//| hint = ca | cg | cs | lu | nc | wb | wt | evict_first | evict_last | evict_normal | no_allocate

//: tg_load_${hint}_${T}
TG_FN ${T} tg_load_${hint}_${T}(const ${T}* from) { return *from; }

//: tg_load_cv_${T}
TG_FN ${T} tg_load_cv_${T}(const ${T}* from) { return tg_load_volatile_${T}(from); }

//: tg_store_${hint}_${T}
TG_FN void tg_store_${hint}_${T}(${T}* to, ${T} value) { *to = value; }

//: tg_store_nibble_atomic
TG_FN void tg_store_nibble_atomic(u8* pair, int half, int value) {
  __atomic_fetch_and(pair, (u8)~(15 << 4 * half), __ATOMIC_RELAXED);
  __atomic_fetch_or(pair, (u8)((value & 15) << 4 * half), __ATOMIC_RELAXED);
}

//: tg_atomic_load_${T}_${space}_${order}_${reach}
TG_FN ${T} tg_atomic_load_${T}_${space}_${order}_${reach}(const void* place) {
  return __atomic_load_n((const ${T}*)place, __ATOMIC_${read});
}

//: tg_atomic_store_${T}_${space}_${order}_${reach}
TG_FN void tg_atomic_store_${T}_${space}_${order}_${reach}(void* place, ${T} value) {
  __atomic_store_n((${T}*)place, value, __ATOMIC_${write});
}

//: tg_atomic_cas_${T}_${space}_${order}_${reach}
TG_FN ${T} tg_atomic_cas_${T}_${space}_${order}_${reach}(void* place, ${T} expected, ${T} value) {
  __atomic_compare_exchange_n((${T}*)place, &expected, value, 0, __ATOMIC_${update}, __ATOMIC_${read});
  return expected;
}

//: tg_atomic_${op}_${T}_${space}_${order}_${reach}
//| op builtin = add fetch_add | and fetch_and | or fetch_or | xor fetch_xor | exchange exchange_n
TG_FN ${T} tg_atomic_${op}_${T}_${space}_${order}_${reach}(void* place, ${T} value) {
  return __atomic_${builtin}((${T}*)place, value, __ATOMIC_${update});
}

//: tg_atomic_${op}_${T}_${space}_${order}_${reach}
//| op = min | max
TG_FN ${T} tg_atomic_${op}_${T}_${space}_${order}_${reach}(void* place, ${T} value) {
  ${T} old = __atomic_load_n((${T}*)place, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n((${T}*)place, &old, tg_${op}_${T}(old, value), 0, __ATOMIC_${update},
                                      __ATOMIC_RELAXED)) {}
  return old;
}

//: tg_atomic_add_${T}_${space}_${order}_${reach}
//| T U decode encode = f16 u16 tg_f16_to_f32 tg_f32_to_f16 | bf16 u16 tg_bf16_to_f32 tg_f32_to_bf16
//| T U decode encode = f32 u32 tg_f32_of_bits tg_bits_of_f32 | f64 u64 tg_f64_of_bits tg_bits_of_f64
TG_FN ${T} tg_atomic_add_${T}_${space}_${order}_${reach}(void* place, ${T} value) {
  union { ${T} value; ${U} bits; } term = {value}, old;
  old.bits = __atomic_load_n((${U}*)place, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n((${U}*)place, &old.bits, ${encode}(${decode}(old.bits) + ${decode}(term.bits)), 0,
                                      __ATOMIC_${update}, __ATOMIC_RELAXED)) {}
  return old.value;
}

//: tg_red_${op}_${T}_${space}_${order}_${reach}
//| op = add | min | max | and | or | xor
TG_FN void tg_red_${op}_${T}_${space}_${order}_${reach}(void* place, ${T} value) {
  tg_atomic_${op}_${T}_${space}_${order}_${reach}(place, value);
}
