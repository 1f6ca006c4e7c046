// What users' C++ expects from the headers of CUDA and TileLang. It is the same on the GPU and on the emulator.

//: TL_DEVICE TL_HOST_DEVICE TL_DEVICE_NOINLINE
#define TL_DEVICE __forceinline__ __device__
#define TL_HOST_DEVICE __forceinline__ __device__
#define TL_DEVICE_NOINLINE __noinline__ __device__

//: int${N}_t uint${N}_t
//| N = 8 | 16 | 32 | 64
typedef i${N} int${N}_t;
typedef u${N} uint${N}_t;

//: ${name}
//| name T = uintptr_t u64 | intptr_t i64 | uint u32 | ushort u16 | uchar u8
typedef ${T} ${name};

//: INFINITY NAN
#define INFINITY TG_INFINITY
#define NAN TG_NAN

//: ${name}
//| name T = half_t f16 | bfloat16_t bf16 | fp8_e4_t e4m3 | fp8_e5_t e5m2
// It computes as a float, and rounds when it is assigned.
struct ${name} {
  ${T} bits;
  ${name}() = default;
  __device__ ${name}(float value) : bits(tg_f32_to_${T}(value)) {}
  static __device__ ${name} of(${T} bits) { ${name} value; value.bits = bits; return value; }
  static __device__ ${name} bitcast(${T} bits) { return of(bits); }
  __device__ ${T} raw() const { return bits; }
  __device__ operator float() const { return tg_${T}_to_f32(bits); }
  __device__ ${name}& operator+=(float other) { return *this = *this + other; }
  __device__ ${name}& operator-=(float other) { return *this = *this - other; }
  __device__ ${name}& operator*=(float other) { return *this = *this * other; }
  __device__ ${name}& operator/=(float other) { return *this = *this / other; }
};

//: ${alias}
//| alias T = __half half_t | half half_t | __nv_bfloat16 bfloat16_t | nv_bfloat16 bfloat16_t
typedef ${T} ${alias};

//: cutlass
namespace cutlass {
using ::bfloat16_t;
using ::half_t;
typedef fp8_e4_t float_e4m3_t;
typedef fp8_e5_t float_e5m2_t;
}

//: __${name}2float __float2${name} __float2${name}_rn __${name}_as_ushort __ushort_as_${name}
//| name T = half half_t | bfloat16 bfloat16_t
TG_FN float __${name}2float(${T} a) { return a; }
TG_FN ${T} __float2${name}(float a) { return a; }
TG_FN ${T} __float2${name}_rn(float a) { return a; }
TG_FN u16 __${name}_as_ushort(${T} a) { return a.bits; }
TG_FN ${T} __ushort_as_${name}(u16 bits) { return ${T}::of(bits); }

//: __h${op}
//| op result = add a+b | sub a-b | mul a*b | div a/b
template <class T> TG_FN T __h${op}(T left, T right) { const float a = left, b = right; return ${result}; }

//: __hfma
template <class T> TG_FN T __hfma(T a, T b, T c) { return fmaf(a, b, c); }

//: __half2 __half2_raw half2 __nv_bfloat162 __nv_bfloat162_raw nv_bfloat162 tg_pair
template <class T> struct alignas(4) tg_pair { T x, y; };
typedef tg_pair<half_t> __half2, half2;
typedef tg_pair<bfloat16_t> __nv_bfloat162, nv_bfloat162;
// A pair as its bits.
template <class T> struct alignas(4) tg_raw_pair {
  u16 x, y;
  tg_raw_pair() = default;
  __device__ tg_raw_pair(tg_pair<T> pair) : x(pair.x.bits), y(pair.y.bits) {}
  __device__ operator tg_pair<T>() const { return {T::of(x), T::of(y)}; }
};
typedef tg_raw_pair<half_t> __half2_raw;
typedef tg_raw_pair<bfloat16_t> __nv_bfloat162_raw;

//: __floats2${name}2_rn __float22${name}2_rn __float2${name}2_rn __${name}22float2 __${name}2${same}2 __halves2${name}2
//| name T ptx = half half_t f16x2 | bfloat16 bfloat16_t bf16x2
//| same = half | bfloat16
TG_FN tg_pair<${T}> __floats2${name}2_rn(float low, float high) {
#ifdef __CUDA_ARCH__
  u32 bits;
  asm("cvt.rn.${ptx}.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return *(tg_pair<${T}>*)&bits;
#else
  return {low, high};
#endif
}
TG_FN tg_pair<${T}> __float22${name}2_rn(float2 a) { return __floats2${name}2_rn(a.x, a.y); }
TG_FN tg_pair<${T}> __float2${name}2_rn(float a) { return __floats2${name}2_rn(a, a); }
TG_FN float2 __${name}22float2(tg_pair<${T}> a) { return {a.x, a.y}; }
TG_FN tg_pair<${T}> __${name}2${name}2(${T} a) { return {a, a}; }
TG_FN tg_pair<${T}> __halves2${name}2(${T} low, ${T} high) { return {low, high}; }

//: __${side}2half __${side}2bfloat16 __${side}2float
//| side member = low x | high y
TG_FN half_t __${side}2half(__half2 a) { return a.${member}; }
TG_FN bfloat16_t __${side}2bfloat16(__nv_bfloat162 a) { return a.${member}; }
template <class T> TG_FN float __${side}2float(tg_pair<T> a) { return a.${member}; }

//: __hfma2
template <class T> TG_FN tg_pair<T> __hfma2(tg_pair<T> a, tg_pair<T> b, tg_pair<T> c) {
#ifdef __CUDA_ARCH__
  u32 bits;
  if constexpr (std::is_same_v<T, half_t>)
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(bits) : "r"(*(u32*)&a), "r"(*(u32*)&b), "r"(*(u32*)&c));
  else
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(bits) : "r"(*(u32*)&a), "r"(*(u32*)&b), "r"(*(u32*)&c));
  return *(tg_pair<T>*)&bits;
#else
  return {tg_f64_to_odd_f32((double)a.x * b.x + c.x), tg_f64_to_odd_f32((double)a.y * b.y + c.y)};
#endif
}

//: __hadd2 __hsub2 __hmul2 __hneg2
// As multiply-adds, which are all that bfloat16 has before sm_90.
template <class T> TG_FN tg_pair<T> tg_both(u16 half, u16 bfloat16) {
  const T each = T::of(std::is_same_v<T, half_t> ? half : bfloat16);
  return {each, each};
}
template <class T> TG_FN auto __hadd2(tg_pair<T> a, tg_pair<T> b) { return __hfma2(a, tg_both<T>(0x3c00, 0x3f80), b); }
template <class T> TG_FN auto __hsub2(tg_pair<T> a, tg_pair<T> b) { return __hfma2(b, tg_both<T>(0xbc00, 0xbf80), a); }
template <class T> TG_FN auto __hmul2(tg_pair<T> a, tg_pair<T> b) { return __hfma2(a, b, tg_both<T>(0x8000, 0x8000)); }
template <class T> TG_FN auto __hneg2(tg_pair<T> a) { return __hmul2(a, tg_both<T>(0xbc00, 0xbf80)); }

//: __nv_fp8x2_storage_t __nv_fp8_storage_t __NV_SATFINITE __NV_E4M3 __NV_E5M2
typedef u8 __nv_fp8_storage_t;
typedef u16 __nv_fp8x2_storage_t;
enum __nv_saturation_t { __NV_SATFINITE = 1 };
enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };

//: __nv_cvt_float2_to_fp8x2
TG_FN __nv_fp8x2_storage_t __nv_cvt_float2_to_fp8x2(float2 a, __nv_saturation_t, __nv_fp8_interpretation_t kind) {
#if __CUDA_ARCH__ >= 890
  u16 bits;
  if (kind == __NV_E4M3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(a.y), "f"(a.x));
  else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(a.y), "f"(a.x));
  return bits;
#else
  if (kind == __NV_E4M3) return tg_f32_to_e4m3(a.x) | tg_f32_to_e4m3(a.y) << 8;
  return tg_f32_to_e5m2(a.x) | tg_f32_to_e5m2(a.y) << 8;
#endif
}

//: __nv_cvt_fp8x2_to_halfraw2
TG_FN __half2_raw __nv_cvt_fp8x2_to_halfraw2(__nv_fp8x2_storage_t a, __nv_fp8_interpretation_t kind) {
#if __CUDA_ARCH__ >= 890
  u32 bits;
  if (kind == __NV_E4M3) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bits) : "h"(a));
  else asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(bits) : "h"(a));
  return *(__half2_raw*)&bits;
#else
  if (kind == __NV_E4M3) return __half2{tg_e4m3_to_f32(a & 255), tg_e4m3_to_f32(a >> 8)};
  return __half2{tg_e5m2_to_f32(a & 255), tg_e5m2_to_f32(a >> 8)};
#endif
}

//: __builtin_memcpy __builtin_memset memcpy memset
#ifdef __CUDA_ARCH__
#define __builtin_memcpy memcpy
#define __builtin_memset memset
#else
#define memcpy __builtin_memcpy
#define memset __builtin_memset
#endif

//: is_same is_same_v conditional conditional_t enable_if enable_if_t
namespace std {
template <class A, class B> struct is_same { static constexpr bool value = false; };
template <class A> struct is_same<A, A> { static constexpr bool value = true; };
template <class A, class B> constexpr bool is_same_v = is_same<A, B>::value;
template <bool, class A, class B> struct conditional { typedef A type; };
template <class A, class B> struct conditional<false, A, B> { typedef B type; };
template <bool first, class A, class B> using conditional_t = typename conditional<first, A, B>::type;
template <bool, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { typedef T type; };
template <bool holds, class T = void> using enable_if_t = typename enable_if<holds, T>::type;
}

// TileLang's own functions. Those with PTX compile for the emulator only while nothing calls them.

//: smem_ptr_to_uint cast_smem_ptr_to_int
TG_FN u32 smem_ptr_to_uint(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }
TG_FN u32 cast_smem_ptr_to_int(const void* pointer) { return smem_ptr_to_uint(pointer); }

//: DataType
namespace tl {
enum class DataType {
  kInt4, kUInt4, kInt8, kUInt8, kInt16, kUInt16, kInt32, kUInt32, kInt64, kUInt64, kFloat8_e4m3, kFloat8_e5m2,
  kFloat16, kBFloat16, kFloat16x2, kFloat32, kTensorFloat32, kFloat64
};
}

//: GmmaDescriptor initialize_wgmma_descriptor increase_descriptor_offset
namespace tl {
struct GmmaDescriptor {
  u64 desc_;
  __device__ GmmaDescriptor(u64 fields = 0) : desc_(fields) {}
  __device__ operator u64() const { return desc_; }
  // An offset, in units of 16 bytes, never carries into the upper half.
  template <class T> __device__ GmmaDescriptor operator+(T offset) const {
    return (desc_ & 0xffffffff00000000ull) | (u32)((u32)desc_ + (u32)offset);
  }
};
template <int swizzle = 0, int leading = 0, int stride = 0, class T>
TG_FN void initialize_wgmma_descriptor(GmmaDescriptor& descriptor, T* start) {
  const u32 address = smem_ptr_to_uint(start) >> 4 & 0x3fff;
  descriptor.desc_ = (u64)swizzle << 62 | (u64)stride << 32 | ((u32)leading << 16 | address);
}
template <class T> TG_FN void increase_descriptor_offset(GmmaDescriptor& descriptor, T bytes) {
  descriptor = descriptor + (bytes >> 4);
}
}

//: warpgroup_fence_operand
namespace tl {
template <class T> TG_FN void warpgroup_fence_operand(T* registers, int count) {
#ifdef __CUDA_ARCH__
#pragma unroll
  for (int i = 0; i < count; ++i) {
    if constexpr (std::is_same_v<T, float>) asm volatile("" : "+f"(registers[i]) : : "memory");
    else asm volatile("" : "+r"(((u32*)registers)[i]) : : "memory");
  }
#endif
}
}

//: warpgroup_${name}
//| name opcode = arrive fence | commit_batch commit_group
namespace tl {
TG_FN void warpgroup_${name}() { asm volatile("wgmma.${opcode}.sync.aligned;" : : : "memory"); }
}

//: ${waiter}
//| waiter = warpgroup_wait | wait_wgmma
namespace tl {
template <int pending> TG_FN void ${waiter}() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(pending) : "memory");
}
}

//: ptx_stmatrix_m8n8_${form}
//| form modifier = x4 - | x4_trans .trans
namespace tl {
TG_FN void ptx_stmatrix_m8n8_${form}(const void* row, i32 a, i32 b, i32 c, i32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4${modifier}.shared.b16 [%0], {%1, %2, %3, %4};"
               : : "r"(smem_ptr_to_uint(row)), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}
}

//: tma_store_add
namespace tl {
TG_FN void tma_store_add(const float* from, float* to, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               : : "l"(to), "r"(smem_ptr_to_uint(from)), "r"(bytes) : "memory");
}
}
