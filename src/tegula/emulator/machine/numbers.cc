// The element types that PTX names, and the intrinsics that only compute.

#include <cstdint>

#include "machine.h"

namespace {

template <class T>
T read_as(const void* place) {
  T value;
  memcpy(&value, place, sizeof value);
  return value;
}

template <class T>
void write_as(void* place, T value) {
  memcpy(place, &value, sizeof value);
}

struct Type {
  const char* name;
  u32 bytes;
  float (*decode)(const u8* element);
  void (*encode)(u8* element, float value);
};

// Products decode so many elements that a table of all values pays.
template <class Bits, float (*widen)(Bits), Bits (*narrow)(float)>
Type narrow_float(const char* name) {
  static float values[1 << 8 * sizeof(Bits)];
  for (u32 bits = 0; bits < std::size(values); ++bits) values[bits] = widen(Bits(bits));
  return {name, sizeof(Bits), [](const u8* p) { return values[read_as<Bits>(p)]; },
          [](u8* p, float value) { write_as(p, narrow(value)); }};
}

const Type TYPES[] = {
    narrow_float<f16, tg_f16_to_f32, tg_f32_to_f16>("f16"),
    narrow_float<bf16, tg_bf16_to_f32, tg_f32_to_bf16>("bf16"),
    narrow_float<e4m3, tg_e4m3_to_f32, tg_f32_to_e4m3>("e4m3"),
    narrow_float<e5m2, tg_e5m2_to_f32, tg_f32_to_e5m2>("e5m2"),
    {"f32", 4, [](const u8* p) { return read_as<float>(p); }, [](u8* p, float value) { write_as(p, value); }},
    {"tf32", 4, [](const u8* p) { return tg_f32_of_bits(read_as<u32>(p) & ~0x1fffu); }, nullptr},
    {"s8", 1, [](const u8* p) { return float(i8(*p)); }, nullptr},
    {"u8", 1, [](const u8* p) { return float(*p); }, nullptr},
    {"s32", 4, nullptr, nullptr},
};

const Type& type_named(const char* name) {
  for (const Type& type : TYPES)
    if (type.name[0] == name[0] && type.name[1] == name[1] && !strcmp(type.name, name)) return type;
  fail(tg_now.site, text("the emulator has no model of the type %s", name));
}

// Adds to an accumulator, or replaces it. One instruction's sum of 8-bit products is exact in a float.
void accumulate(const Type& type, u8* element, float sum, bool keep) {
  if (type.bytes == 2) type.encode(element, keep ? type.decode(element) + sum : sum);
  else if (type.encode) write_as(element, keep ? read_as<float>(element) + sum : sum);
  else write_as(element, (keep ? read_as<u32>(element) : 0) + u32(int(sum)));
}

void add_saturating(u8* element, float sum) {
  write_as(element, int(std::clamp<i64>(i64(read_as<int>(element)) + i64(sum), INT32_MIN, INT32_MAX)));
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

unsigned tg_model_widen_e4m3(unsigned pair) {
  const Type &narrow = type_named("e4m3"), &wide = type_named("f16");
  u32 halves;
  for (int side = 0; side < 2; ++side) {
    wide.encode(reinterpret_cast<u8*>(&halves) + 2 * side, narrow.decode(reinterpret_cast<u8*>(&pair) + side));
  }
  return halves;
}

unsigned tg_model_and_xor(unsigned a, unsigned b, unsigned c) { return (a & b) ^ c; }

unsigned tg_model_byte_permute(unsigned a, unsigned b, unsigned selector) {
  const u64 bytes = u64(b) << 32 | a;
  u32 result = 0;
  for (int position = 0; position < 4; ++position, selector >>= 4) {
    const i8 chosen = i8(bytes >> 8 * (selector & 7));
    result |= u32(u8(selector & 8 ? chosen >> 7 : chosen)) << 8 * position;
  }
  return result;
}
