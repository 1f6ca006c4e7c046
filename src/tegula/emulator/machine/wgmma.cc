// Warpgroup products. One is computed when it is issued, once for all 128 threads. Its registers and its operands
// in shared memory then stay busy until it is waited for.

#include "machine.h"

namespace {

constexpr u32 MOST_COLUMNS = 256, DEPTH_BYTES = 32;

// A descriptor holds only an address. This says which buffer it was made from, for bounds and for names.
std::map<u64, int> described_at;

u64 key_of(const Thread& thread, u32 address) { return u64(thread.index / 128) << 32 | address; }

// A matrix in shared memory, in the canonical layouts of the PTX manual.
class Operand {
 public:
  Operand(u64 descriptor, bool transposed)
      : start_(field(descriptor, 0)),
        leading_(field(descriptor, 16)),
        stride_(field(descriptor, 32)),
        swizzle_(descriptor >> 62 ? 256 >> (descriptor >> 62) : 0),
        transposed_(transposed) {}

  // Calls `visit(shared offset, row, k)` for each 16 bytes of some rows (of M or N), with its first element's place.
  template <class Visit>
  void each_chunk(u32 first, u32 rows, u32 element_bytes, Visit visit) const {
    const u32 packed = CHUNK / element_bytes, depth = DEPTH_BYTES / element_bytes;
    for (u32 row = first; row < first + rows; row += transposed_ ? packed : 1)
      for (u32 k = 0; k < depth; k += transposed_ ? 1 : packed) {
        const u32 offset = transposed_ ? mn_major(row / packed, k) : k_major(row, k / packed);
        visit(swizzled(start_ + offset, swizzle_) - SHARED_WINDOW, row, k);
      }
  }

  // Calls `put(row, k, value)` for each element of those rows.
  template <class Put>
  void read(const Block& block, u32 first, u32 rows, const Type& type, Put put) const {
    each_chunk(first, rows, type.bytes, [&](u32 offset, u32 row, u32 k) {
      for (u32 at = 0; at < CHUNK; at += type.bytes, ++(transposed_ ? row : k))
        put(row, k, type.decode(block.shared + offset + at));
    });
  }

  // Checks a read by a thread's warp, and marks the bytes as busy.
  void check(const Thread& thread, u32 first, u32 rows, const Type& type, Stamp stamp) const {
    const auto described = described_at.upper_bound(key_of(thread, start_));
    if (described == described_at.begin())
      fail(thread.site, who(thread) + " issues a product with a descriptor that points at no shared buffer");
    const int origin = std::prev(described)->second;
    const tg_buffer& buffer = buffer_at(origin);
    stamp.site = origin;
    each_chunk(first, rows, type.bytes, [&](u32 offset, u32, u32) {
      if (offset - buffer.position > u32(buffer.bytes) - CHUNK)
        fail(thread.site, text("out of bounds: a product issued by %s reads %s, which has %d", who(thread).c_str(),
                               element_at(origin, offset).c_str(), buffer.bytes / site_at(origin).element_bytes));
      note_read(thread, *thread.block, offset, CHUNK, stamp);
    });
  }

 private:
  static u32 field(u64 descriptor, int shift) { return (descriptor >> shift & 0x3fff) << 4; }

  u32 k_major(u32 row, u32 chunk) const {
    if (!swizzle_) return row / 8 * stride_ + row % 8 * CHUNK + chunk * leading_;
    return row / 8 * stride_ + row % 8 * swizzle_ + chunk * CHUNK;
  }

  u32 mn_major(u32 chunk, u32 k) const {
    if (!swizzle_) return chunk * stride_ + k / 8 * leading_ + k % 8 * CHUNK;
    const u32 across = swizzle_ / CHUNK;
    return chunk / across * leading_ + chunk % across * CHUNK + k / 8 * stride_ + k % 8 * swizzle_;
  }

  u32 start_, leading_, stride_, swizzle_;
  bool transposed_;
};

struct Product {
  u32 columns;
  const char *d_type, *a_type, *b_type;
  bool transposed_a, transposed_b;
  u64 a, b;
  bool accumulate;
  u8* d;
  const u8* a_registers;
};

void check_operands(Warp* warps, Warpgroup& group, const Product& product) {
  const Thread& leader = warps[0].lanes[0];
  if (group.products.agent < 0) group.products.agent = leader.block->cluster->agents++;
  const Stamp stamp{leader.product_groups.open(), u64(group.products.agent), 0, ASYNC_READ};
  const Operand a(product.a, product.transposed_a), b(product.b, product.transposed_b);
  for (u32 w = 0; w < 4; ++w) {
    const Thread& thread = warps[w].lanes[0];
    if (!product.a_registers) a.check(thread, 16 * w, 16, type_named(product.a_type), stamp);
    if (w == 0 || thread.others != leader.others)
      b.check(thread, 0, product.columns, type_named(product.b_type), stamp);
  }
}

void compute(Warp* warps, const Product& product) {
  const Block& block = *warps[0].lanes[0].block;
  const Type &d_type = type_named(product.d_type), &a_type = type_named(product.a_type);
  static float b[MOST_DEPTH][MOST_COLUMNS + 8];
  Operand(product.b, product.transposed_b)
      .read(block, 0, product.columns, type_named(product.b_type),
            [](u32 column, u32 k, float value) { b[k][column] = value; });
  for (u32 w = 0; w < 4; ++w) {
    Rows a;
    if (product.a_registers)
      for (u32 lane = 0; lane < 32; ++lane)
        gather_rows(a, lane, warps[w].operands<Product>(lane).a_registers, 4, a_type);
    else
      Operand(product.a, product.transposed_a).read(block, 16 * w, 16, a_type, [&](u32 row, u32 k, float value) {
        a[row % 16][k] = value;
      });
    for (u32 column = 0; column < product.columns; column += 8) {
      Eight sums[16];
      multiply(sums, a, b[0] + column, MOST_COLUMNS + 8, DEPTH_BYTES / a_type.bytes);
      for (u32 lane = 0; lane < 32; ++lane)
        scatter(sums, lane, warps[w].operands<Product>(lane).d + column / 2 * d_type.bytes, d_type, product.accumulate);
    }
  }
}

void issue_as_warp(Warp& warp, u32 lanes) {
  require_whole_warp(warp, lanes);
  Block& block = *warp.lanes[0].block;
  const u32 number = warp.lanes[0].index / 128;
  Warpgroup& group = block.groups[number];
  if (++group.arrived < 4) return;
  group.arrived = 0;
  Warp* warps = &block.warps[4 * number];
  const Thread* threads = warps[0].lanes;
  const Product& product = warps[0].operands<Product>(0);
  for (const Thread* thread = threads; thread < threads + 128; ++thread) {
    const Product& own = *static_cast<const Product*>(thread->operands);
    if (thread->site != threads->site || own.a != product.a || own.b != product.b ||
        own.accumulate != product.accumulate)
      fail(threads->site,
           text("%s issues a warpgroup product here, and thread %u another one at @%d@", who(*threads).c_str(),
                thread->index, thread->site),
           "all 128 threads of a warpgroup must issue the same product, with the same descriptors");
  }
  if (tracking) check_operands(warps, group, product);
  compute(warps, product);
  for (u32 w = 0; w < 4; ++w) wake_lanes(warps[w], ALL_LANES);
}

bool overlap(const Registers& registers, const u8* first, u32 bytes) {
  return first < registers.end && registers.first < first + bytes;
}

// Hands registers to a product. The thread's own accesses to them must lie before a fence.
u8* lend_registers(tg_place place, u32 bytes, bool written) {
  u8* first = resolve(place, bytes, 4, "multiplies with");
  if (!launch.program->checked) return first;
  Thread& thread = *current;
  const char* hint = "call wgmma_fence between the two";
  for (const Registers& touched : thread.touched)
    if ((written || touched.written) && overlap(touched, first, bytes))
      fail(place.site,
           text("missing fence: %s issues a product on `%s`, whose registers it accessed at @%d@", who(thread).c_str(),
                buffer_at(place.site).name, touched.site),
           hint);
  if (!thread.has_product_fence)
    fail(place.site,
         text("missing fence: %s issues its first product, on `%s`, with no fence before it", who(thread).c_str(),
              buffer_at(place.site).name),
         "call wgmma_fence first");
  const Registers lent{first, first + bytes, place.site, written, thread.product_groups.open()};
  for (Registers& busy : thread.in_flight)
    if (busy.first == lent.first && busy.end == lent.end) {
      busy = lent;
      return first;
    }
  thread.in_flight.push_back(lent);
  return first;
}

void touch_registers(const u8* first, u32 bytes, int site, bool writes) {
  Thread& thread = *current;
  for (const Registers& busy : thread.in_flight)
    if ((writes || busy.written) && overlap(busy, first, bytes))
      fail(site,
           text("race on the registers of `%s`: %s %s them while the product issued at @%d@ may still be running",
                buffer_at(site).name, who(thread).c_str(), writes ? "writes" : "reads", busy.site),
           "commit the product and wait for it first");
  for (Registers& touched : thread.touched)
    if (touched.site == site) {
      touched.first = std::min(touched.first, first);
      touched.end = std::max(touched.end, first + bytes);
      return;
    }
  thread.touched.push_back({first, first + bytes, site, writes, 0});
}

void issue(Product product, tg_place d) {
  if (product.columns % 8 || product.columns > MOST_COLUMNS)
    fail(d.site, text("a warpgroup product cannot have %u columns", product.columns));
  product.d = lend_registers(d, product.columns / 2 * (strcmp(product.d_type, "f16") ? 4 : 2), true);
  converge(ALL_LANES, "the rest of the warpgroup to issue a product", issue_as_warp, &product);
}

}  // namespace

unsigned long long tg_model_wgmma_descriptor(unsigned leading, unsigned stride, int swizzle, tg_place start) {
  const u32 address = SHARED_WINDOW + shared_offset(resolve(start, 16, 16, "describes"));
  if (tracking && current->lane() == 0) {
    const tg_buffer& buffer = buffer_at(start.site);
    const u32 first = SHARED_WINDOW + buffer.position;
    described_at.erase(described_at.upper_bound(key_of(*current, first)),
                       described_at.lower_bound(key_of(*current, first + buffer.bytes)));
    described_at[key_of(*current, first)] = start.site;
  }
  const u64 mode = swizzle == 128 ? 1 : swizzle == 64 ? 2 : swizzle == 32 ? 3 : 0;
  return (address & 0x3ffff) >> 4 | u64(leading >> 4) << 16 | u64(stride >> 4) << 32 | mode << 62;
}

void tg_model_wgmma_fence() {
  current->has_product_fence = true;
  current->touched.clear();
}

void tg_model_wgmma_commit() { ++current->product_groups.committed; }

// The products are the whole warpgroup's, so one thread that has waited can release their operands for all.
void tg_model_wgmma_wait(int pending) {
  Thread& thread = *current;
  const u32 finished = thread.product_groups.wait(pending);
  const auto done = [&](const Registers& busy) { return busy.group <= finished; };
  thread.in_flight.erase(std::remove_if(thread.in_flight.begin(), thread.in_flight.end(), done),
                         thread.in_flight.end());
  thread.block->groups[thread.index / 128].products.tell(thread, finished);
}

void tg_model_wgmma_ss(int columns, const char* d_type, const char* a_type, const char* b_type, bool transposed_a,
                       bool transposed_b, tg_place d, unsigned long long a, unsigned long long b, bool accumulate) {
  issue({u32(columns), d_type, a_type, b_type, transposed_a, transposed_b, a, b, accumulate, nullptr, nullptr}, d);
}

void tg_model_wgmma_rs(int columns, const char* d_type, const char* a_type, const char* b_type, bool transposed_b,
                       tg_place d, tg_place a, unsigned long long b, bool accumulate) {
  const u8* registers = lend_registers(a, 16, false);
  issue({u32(columns), d_type, a_type, b_type, false, transposed_b, 0, b, accumulate, nullptr, registers}, d);
}

// It only restrains the GPU's compiler.
void tg_model_pin(int count, tg_place registers) { resolve(registers, 4 * count, 4, "pins"); }
