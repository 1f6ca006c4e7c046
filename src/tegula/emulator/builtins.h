// CUDA's own names, as far as users' C++ commonly needs them. Accesses made by such code are not checked.

//: __device__ __host__ __forceinline__ __noinline__ __constant__ __align__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __constant__
#define __align__(bytes) TG_ALIGNED(bytes)

//: warpSize
constexpr int warpSize = 32;

//: size_t
typedef decltype(sizeof 0) size_t;

//: printf
#define printf tg_print

//: __trap
TG_FN void __trap() { tg_assert_failed("the kernel trapped", "", 0); }

//: assert
#define assert(condition) ((condition) ? (void)0 : tg_assert_failed(#condition, __FILE__, __LINE__))

//: ${name}2 make_${name}2
//| name T = float f32 | int i32 | uint u32 | double f64
struct alignas(2 * sizeof(${T})) ${name}2 { ${T} x, y; };
TG_FN ${name}2 make_${name}2(${T} x, ${T} y) { return {x, y}; }

//: ${name}4 make_${name}4
//| name T = float f32 | int i32 | uint u32
struct alignas(16) ${name}4 { ${T} x, y, z, w; };
TG_FN ${name}4 make_${name}4(${T} x, ${T} y, ${T} z, ${T} w) { return {x, y, z, w}; }

//: ${op}
//| op before = min < | max >
template <class A, class B> TG_FN auto ${op}(A a, B b) { return b ${before} a || a != a ? +b : +a; }

//: f${op} f${op}f
//| op = min | max
TG_FN double f${op}(double a, double b) { return tg_${op}_f64(a, b); }
TG_FN float f${op}f(float a, float b) { return tg_${op}_f32(a, b); }

//: abs
template <class T> TG_FN T abs(T a) { return a < 0 ? -a : a; }

//: ${test}
//| test = isnan | isinf | isfinite
#define ${test} __builtin_${test}

//: __${op}f
//| op = exp | exp10 | log | log2 | log10 | sin | cos | tan
TG_FN float __${op}f(float a) { return ${op}f(a); }

//: __powf __fdividef __frcp_rn __fsqrt_rn __frsqrt_rn __fmaf_rn __saturatef
TG_FN float __powf(float a, float b) { return powf(a, b); }
TG_FN float __fdividef(float a, float b) { return a / b; }
TG_FN float __frcp_rn(float a) { return 1 / a; }
TG_FN float __fsqrt_rn(float a) { return sqrtf(a); }
TG_FN float __frsqrt_rn(float a) { return (float)rsqrt(a); }
TG_FN float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
TG_FN float __saturatef(float a) { return tg_min_f32(tg_max_f32(a, 0), 1); }

//: __f${op}_rn
//| op result = add a+b | sub a-b | mul a*b | div a/b
TG_FN float __f${op}_rn(volatile float a, volatile float b) { return ${result}; }

//: __${F}_as_${I} __${I}_as_${F}
//| F N = float 32 | double 64
//| I T = int i32 | uint u32 | longlong i64
TG_FN ${T} __${F}_as_${I}(${F} a) { return tg_bits_of_f${N}(a); }
TG_FN ${F} __${I}_as_${F}(${T} a) { return tg_f${N}_of_bits(a); }

//: __float2${I}_${mode}
//| I T = int i32 | uint u32 | ll i64 | ull u64
//| mode function = rn rintf | rz truncf | rd floorf | ru ceilf
TG_FN ${T} __float2${I}_${mode}(float a) { return tg_f32_to_${T}(${function}(a)); }

//: __${I}2float_rn
//| I T = int i32 | uint u32 | ll i64 | ull u64
TG_FN float __${I}2float_rn(${T} a) { return (float)a; }

//: __${name} __${name}ll
//| name op = popc popcount | clz clz | ffs ffs | brev brev
TG_FN u32 __${name}(u32 a) { return tg_${op}_u32(a); }
TG_FN u64 __${name}ll(u64 a) { return tg_${op}_u64(a); }

//: __${name}
//| name T = mulhi i32 | umulhi u32 | mul64hi i64 | umul64hi u64
TG_FN ${T} __${name}(${T} a, ${T} b) { return tg_mulhi_${T}(a, b); }

//: __byte_perm __dp4a
TG_FN u32 __byte_perm(u32 a, u32 b, u32 selector) { return tg_model_byte_permute(a, b, selector & 0x7777); }
TG_FN int __dp4a(int a, int b, int c) { return tg_model_dp4a(a, b, c); }

//: __ld${hint}
//| hint = g | ca | cg | cs
template <class T> TG_FN T __ld${hint}(const T* from) { return *from; }

//: __syncthreads __syncthreads_and __syncthreads_or __syncthreads_count __syncwarp
#define __syncthreads tg_model_sync_threads
#define __syncthreads_and tg_model_sync_threads_and
#define __syncthreads_or tg_model_sync_threads_or
#define __syncthreads_count tg_model_sync_threads_count
TG_FN void __syncwarp(u32 lanes = ~0u) { tg_model_sync_warp(lanes); }

//: __threadfence __threadfence_block __threadfence_system __nanosleep clock64
#define __threadfence() tg_model_memory_fence("gpu")
#define __threadfence_block() tg_model_memory_fence("cta")
#define __threadfence_system() tg_model_memory_fence("sys")
#define __nanosleep tg_model_nanosleep
#define clock64 tg_model_clock

//: __ballot_sync __any_sync __all_sync __match_any_sync __activemask
#define __ballot_sync tg_model_ballot
#define __any_sync(lanes, holds) tg_model_vote("any", lanes, holds)
#define __all_sync(lanes, holds) tg_model_vote("all", lanes, holds)
#define __match_any_sync tg_match_any
#define __activemask tg_model_active_mask

//: __shfl_${name}
//| name mode = sync idx | xor_sync xor | up_sync up | down_sync down
template <class T> TG_FN T __shfl_${name}(u32 lanes, T value, int lane, int width = 32) {
  return tg_shuffle_${mode}(lanes, value, lane, width);
}

//: tg_update
// Only one thread runs at a time, so an update is atomic as it stands.
template <class T, class Change> TG_FN T tg_update(T* place, Change change) {
  tg_about_to_update(place, sizeof(T));
  const T old = *place;
  *place = change(old);
  tg_written();
  return old;
}

//: atomic${name}
//| name new = Add old+b | Sub old-b | And old&b | Xor old^b | Exch b | Min min(old,b) | Max max(old,b)
template <class T, class U> TG_FN T atomic${name}(T* place, U operand) {
  return tg_update(place, [b = T(operand)](T old) { return ${new}; });
}

//: atomicOr
template <class T, class U> TG_FN T atomicOr(T* place, U operand) {
  return tg_update(place, [=](T old) { return old | T(operand); });
}

//: atomicCAS
template <class T, class U, class V> TG_FN T atomicCAS(T* place, U expected, V value) {
  return tg_update(place, [=](T old) { return old == T(expected) ? T(value) : old; });
}

//: __cvta_generic_to_shared
// Only PTX can use the result, so it need not be the emulator's own address.
TG_FN size_t __cvta_generic_to_shared(const void* pointer) { return (const u8*)pointer - tg_shared; }

//: __v${op}${sign}${lanes}
//| op result = max a<b?b:a | min a<b?a:b | cmpgt -(a>b) | cmpge -(a>=b) | cmplt -(a<b) | cmple -(a<=b)
//| sign letter = u u | s i
//| lanes bits = 2 16 | 4 8
TG_FN u32 __v${op}${sign}${lanes}(u32 left, u32 right) {
  return tg_by_lanes<${letter}${bits}>(left, right, [](int a, int b) { return ${result}; });
}

//: __v${name}${lanes}
//| name result = add a+b | sub a-b | cmpeq -(a==b) | cmpne -(a!=b)
//| lanes bits = 2 16 | 4 8
TG_FN u32 __v${name}${lanes}(u32 left, u32 right) {
  return tg_by_lanes<u${bits}>(left, right, [](int a, int b) { return ${result}; });
}

//: tg_by_lanes
template <class T, class Op> TG_FN u32 tg_by_lanes(u32 left, u32 right, Op op) {
  u32 packed = 0;
  for (int at = 0, bits = 8 * sizeof(T); at < 32; at += bits)
    packed |= (op(T(left >> at), T(right >> at)) & ((1u << bits) - 1)) << at;
  return packed;
}

//: __st${hint}
//| hint = wb | cg | cs | wt
template <class T> TG_FN void __st${hint}(T* to, T value) { *to = value; }
