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
  __device__ operator float() const { return tg_${T}_to_f32(bits); }
  __device__ ${name}& operator+=(float other) { return *this = *this + other; }
  __device__ ${name}& operator-=(float other) { return *this = *this - other; }
  __device__ ${name}& operator*=(float other) { return *this = *this * other; }
  __device__ ${name}& operator/=(float other) { return *this = *this / other; }
};

//: ${alias}
//| alias T = __half half_t | half half_t | __nv_bfloat16 bfloat16_t | nv_bfloat16 bfloat16_t
typedef ${T} ${alias};

//: __${name}2float __float2${name} __float2${name}_rn __${name}_as_ushort __ushort_as_${name}
//| name T = half half_t | bfloat16 bfloat16_t
TG_FN float __${name}2float(${T} a) { return a; }
TG_FN ${T} __float2${name}(float a) { return a; }
TG_FN ${T} __float2${name}_rn(float a) { return a; }
TG_FN u16 __${name}_as_ushort(${T} a) { return a.bits; }
TG_FN ${T} __ushort_as_${name}(u16 bits) { return ${T}::of(bits); }

//: __h${op}
//| op symbol = add + | sub - | mul * | div /
template <class T> TG_FN T __h${op}(T a, T b) { return (float)a ${symbol} (float)b; }

//: __hfma
template <class T> TG_FN T __hfma(T a, T b, T c) { return fmaf(a, b, c); }
