// The element types that PTX names, and the intrinsics that only compute.

#include "machine.h"

namespace {

template <class T> T read_as(const void* place) {
  T value;
  memcpy(&value, place, sizeof value);
  return value;
}

template <class T> void write_as(void* place, T value) { memcpy(place, &value, sizeof value); }

struct Type {
  const char* name;
  u32 bytes;
  float (*decode)(const u8* element);
  void (*encode)(u8* element, float value);
};

#define NARROW_FLOAT(T)                                                       \
  Type{#T, sizeof(T), [](const u8* p) { return tg_##T##_to_f32(read_as<T>(p)); }, \
       [](u8* p, float value) { write_as(p, tg_f32_to_##T(value)); }}

const Type TYPES[] = {
    NARROW_FLOAT(f16),
    NARROW_FLOAT(bf16),
    NARROW_FLOAT(e4m3),
    NARROW_FLOAT(e5m2),
    {"f32", 4, [](const u8* p) { return read_as<float>(p); }, [](u8* p, float value) { write_as(p, value); }},
    {"tf32", 4, [](const u8* p) { return tg_f32_of_bits(read_as<u32>(p) & ~0x1fffu); }, nullptr},
    {"s8", 1, [](const u8* p) { return float(i8(*p)); }, nullptr},
    {"u8", 1, [](const u8* p) { return float(*p); }, nullptr},
    {"s32", 4, nullptr, nullptr},
};

const Type& type_named(const char* name) {
  for (const Type& type : TYPES)
    if (type.name[0] == name[0] && !strcmp(type.name, name)) return type;
  fail(tg_now.site, text("the emulator has no model of the type %s", name));
}

// Adds to an accumulator, or replaces it. One instruction's sum of 8-bit products is exact in a float.
void accumulate(const Type& type, u8* element, float sum, bool keep) {
  if (type.bytes == 2) type.encode(element, keep ? type.decode(element) + sum : sum);
  else if (type.encode) write_as(element, keep ? read_as<float>(element) + sum : sum);
  else write_as(element, (keep ? read_as<u32>(element) : 0) + u32(int(sum)));
}

}  // namespace

float tg_model_to_tf32(float value) {
  const u32 bits = tg_bits_of_f32(value);  // to nearest, with ties away from zero
  return tg_f32_of_bits((value != value ? 0x7fffffff : bits + 0x1000) & ~0x1fffu);
}

int tg_model_dp4a(int a, int b, int c) {
  u32 sum = c;
  for (int shift = 0; shift < 32; shift += 8) sum += i8(a >> shift) * i8(b >> shift);
  return sum;
}

unsigned tg_model_byte_permute(unsigned a, unsigned b, unsigned selector) {
  const u64 bytes = u64(b) << 32 | a;
  u32 result = 0;
  for (int position = 0; position < 4; ++position, selector >>= 4) {
    const i8 chosen = i8(bytes >> 8 * (selector & 7));
    result |= u32(u8(selector & 8 ? chosen >> 7 : chosen)) << 8 * position;
  }
  return result;
}
