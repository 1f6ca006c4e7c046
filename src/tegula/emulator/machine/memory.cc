// Loads, stores and copies by threads, and the checks of their bounds and alignment.

#include "machine.h"

namespace {

constexpr Span ANYWHERE{nullptr, 0, ~0ull};
constexpr tg_manner OBSERVING{true}, REPLACING{false, false, false, true};

std::vector<Span> extents;  // for each global buffer, the tensor that it lies in
std::vector<Span> written;  // in a strict launch, the tensors that it may write
std::vector<u8> contested;  // for each buffer, whether it is global and overlaps one of those

// The tensors that hold an address, as one span. An address that none holds came from memory, and is trusted.
Span tensor_around(u64 address) {
  Span around = ANYWHERE;
  for (const Span* tensor = launch.tensors; tensor < launch.tensors + launch.tensor_count; ++tensor) {
    if (tensor->end == ANYWHERE.end || address < tensor->first) continue;
    if (address >= tensor->end && address != tensor->first) continue;
    if (!around.name) around = *tensor;
    around.first = std::min(around.first, tensor->first);
    around.end = std::max(around.end, tensor->end);
  }
  return around;
}

// Memory that the kernel only reads can have no race, and needs no history.
bool is_contested(Span span) {
  return std::any_of(written.begin(), written.end(),
                     [&](Span other) { return other.first < span.end && span.first < other.end; });
}

void find_extents() {
  const auto tensor_of = [](int position) {
    return position < 0 ? ANYWHERE : tensor_around(launch.arguments[position]);
  };
  extents.clear();
  written.clear();
  contested.clear();
  for (int index = 0; strict && index < launch.program->written_count; ++index)
    written.push_back(tensor_of(launch.program->written[index]));
  for (int index = 0; index < launch.program->buffer_count; ++index) {
    const tg_buffer& buffer = launch.program->buffers[index];
    extents.push_back(buffer.scope == TG_GLOBAL ? tensor_of(buffer.position) : ANYWHERE);
    contested.push_back(buffer.scope == TG_GLOBAL && is_contested(extents.back()));
  }
}

[[noreturn]] void fail_access(const char* problem, tg_place place, u32 bytes, const char* verb, std::string detail) {
  const char* scopes[] = {"global", "shared", "local"};
  const tg_buffer& buffer = buffer_at(place.site);
  const u32 count = bytes / site_at(place.site).element_bytes;
  const std::string elements = count > 1 ? text("elements %lld to %lld", place.index, place.index + count - 1)
                                         : text("element %lld", place.index);
  fail(place.site, text("%s: %s %s %s of %s buffer `%s`, %s", problem, who(*current).c_str(), verb, elements.c_str(),
                        scopes[buffer.scope], buffer.name, detail.c_str()));
}

// The address of some bytes, once they are known to lie in their buffer and to be aligned.
inline u8* resolve(tg_place place, u32 bytes, u32 alignment, const char* verb) {
  const tg_site& site = site_at(place.site);
  const u64 array = u64(place.array), address = array + u64(place.index) * site.element_bytes;
  if (!launch.program->checked) return reinterpret_cast<u8*>(address);
  const tg_buffer& buffer = launch.program->buffers[site.buffer];
  const Span span = buffer.scope == TG_GLOBAL ? extents[site.buffer] : Span{buffer.name, array, array + buffer.bytes};
  if (address < span.first || address > span.end || span.end - address < bytes) {
    const i64 first = i64(span.first - array) / site.element_bytes, end = i64(span.end - array) / site.element_bytes;
    fail_access("out of bounds", place, bytes, verb,
                first ? text("whose memory holds elements %lld to %lld", first, end - 1) : text("which has %lld", end));
  }
  if (address & (alignment - 1))
    fail_access("misaligned access", place, bytes, verb,
                text("at an address that is %llu past a multiple of %u bytes", address % alignment, alignment));
  current->site = place.site;
  return reinterpret_cast<u8*>(address);
}

u32 shared_offset(const u8* address) { return u32(address - current->block->shared); }

// Local arrays are registers, and need no alignment beyond a register's.
u32 alignment_for(tg_place place, u32 bytes) {
  return buffer_at(place.site).scope == TG_LOCAL ? std::min(bytes, 4u) : bytes;
}

bool is_contested(int site) { return strict && contested[site_at(site).buffer]; }

Touch touch(int site, const u8* address, u32 bytes, Kind kind, const void* other_value = nullptr) {
  const u32 element_bytes = site_at(site).element_bytes;
  return {address, bytes, element_bytes, current->stamp(site, kind), static_cast<const u8*>(other_value)};
}

const u8* load(tg_place place, u32 bytes) {
  const u8* address = resolve(place, bytes, alignment_for(place, bytes), "reads");
  if (is_contested(place.site)) note_global<READ>(touch(place.site, address, bytes, READ));
  const tg_buffer& buffer = buffer_at(place.site);
  if (buffer.scope == TG_SHARED && tracking)
    note_read(*current, *current->block, shared_offset(address), bytes, current->stamp(place.site, READ));
  if (buffer.scope == TG_LOCAL && buffer.special) touch_registers(address, bytes, place.site, false);
  return address;
}

u8* prepare_store(tg_place place, u32 bytes) {
  u8* address = resolve(place, bytes, alignment_for(place, bytes), "writes");
  const tg_buffer& buffer = buffer_at(place.site);
  if (buffer.scope == TG_LOCAL && buffer.special) touch_registers(address, bytes, place.site, true);
  return address;
}

void store_shared(const Thread& thread, u8* address, const void* value, u32 bytes, Stamp stamp) {
  if (tracking) note_write(thread, *thread.block, shared_offset(address), bytes, stamp, !memcmp(address, value, bytes));
  memmove(address, value, bytes);
}

u8* store(tg_place place, const void* value, u32 bytes) {
  u8* address = prepare_store(place, bytes);
  if (is_contested(place.site)) note_global<WRITE>(touch(place.site, address, bytes, WRITE, value));
  if (buffer_at(place.site).scope != TG_SHARED) return static_cast<u8*>(memmove(address, value, bytes));
  store_shared(*current, address, value, bytes, current->stamp(place.site, WRITE));
  return address;
}

void acquire_within_block(const u8* address) {
  const auto flag = current->block->flags.find(address);
  if (flag == current->block->flags.end()) return;
  Announcement released;
  released.publish(flag->second.clock());
  released.tell(*current);
}

// Atomics and volatile accesses in shared memory pass on what the threads that released through them knew.
void note_shared_atomic(const u8* address, int site_number) {
  const tg_site& site = site_at(site_number);
  Block& block = *current->block;
  const u32 offset = shared_offset(address);
  if (site.polls) acquire_within_block(address);
  const Stamp stamp = current->stamp(site_number, site.use == TG_ATOMIC_READS ? ATOMIC_READ : ATOMIC_WRITE);
  if (site.use == TG_ATOMIC_WRITES) note_write(*current, block, offset, site.element_bytes, stamp, false);
  else note_read(*current, block, offset, site.element_bytes, stamp);
  if (site.use != TG_ATOMIC_READS && (site.manner.releases || current->has_memory_fence))
    block.flags[address].release(*current);
}

// So do those in global memory after a fence of the block.
void note_global_atomic(const Touch& touch, const tg_manner& manner) {
  if (manner.observes && !current->block->flags.empty()) acquire_within_block(touch.address);
  if (touch.other_value) note_global<ATOMIC_WRITE>(touch, manner);
  else note_global<ATOMIC_READ>(touch, manner);
  if (touch.other_value && current->has_block_fence && launch.program->observes)
    current->block->flags[touch.address].release(*current);
}

inline void expect_write(decltype(PendingWrite::kind) kind, const void* address, u32 bytes, int site,
                         tg_manner manner) {
  current->writing = {kind, {address, 0, site}, bytes, manner, 0};
  if (bytes == 4) memcpy(&current->writing.value, address, 4);  // without a call
  else memcpy(&current->writing.value, address, bytes);
}

u8* access_atomically(tg_place place) {
  const tg_site& site = site_at(place.site);
  const bool reads = site.use == TG_ATOMIC_READS;
  u8* address = resolve(place, site.element_bytes, site.element_bytes, reads ? "reads" : "updates");
  if (site.polls) {
    tg_now.site = place.site;
    poll(address);
  }
  if (!reads) watch_for_change(address, site.element_bytes);
  if (tracking && buffer_at(place.site).scope == TG_SHARED) note_shared_atomic(address, place.site);
  if (!is_contested(place.site)) return address;
  if (reads) note_global_atomic(touch(place.site, address, site.element_bytes, ATOMIC_READ), site.manner);
  else expect_write(PendingWrite::ATOMIC, address, site.element_bytes, place.site, site.manner);
  return address;
}

void land_copies(u32 last_group, const MBarrier* barrier) {
  std::vector<AsyncCopy>& copies = current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group <= last_group; ++copy) {
    const auto stamp = [&](int site, Kind kind) {
      return barrier ? barrier->stamp(site, kind) : current->stamp(site, kind);
    };
    note_landing(*current, *copy, stamp(copy->site, WRITE));
    if (!copy->source) continue;
    Touch read = touch(copy->source_site, copy->source, copy->bytes, READ);  // which may have been as late as this
    read.stamp = stamp(copy->source_site, READ);
    note_global<READ>(read);
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace

void* tg_access(const void* array, long long index, int site_number) {
  const tg_place place{array, index, site_number};
  const tg_site& site = site_at(site_number);
  if (tg_attention) tg_attend();
  if (site.use == TG_READS) return const_cast<u8*>(load(place, site.element_bytes));
  if (site.use != TG_WRITES) return access_atomically(place);
  if (buffer_at(site_number).scope == TG_SHARED) {
    current->writing = {PendingWrite::SHARED, place, u32(site.element_bytes), {}, 0};
    return &current->writing.value;
  }
  u8* address = prepare_store(place, site.element_bytes);
  if (is_contested(site_number)) expect_write(PendingWrite::PLAIN, address, site.element_bytes, site_number, {});
  return address;
}

void tg_written() {
  PendingWrite& write = current->writing;
  const auto made = [&](Kind kind) -> Touch {
    const Stamp stamp = current->stamp(write.place.site, kind);
    return {static_cast<const u8*>(write.place.array), write.bytes, write.bytes, stamp,
            reinterpret_cast<u8*>(&write.value),       true};
  };
  switch (std::exchange(write.kind, PendingWrite::NONE)) {
    case PendingWrite::SHARED: store(write.place, &write.value, write.bytes); break;
    case PendingWrite::PLAIN: note_global<WRITE>(made(WRITE)); break;
    case PendingWrite::ATOMIC: note_global_atomic(made(ATOMIC_WRITE), write.manner); break;
    case PendingWrite::NONE: break;  // it was masked off, or nothing is looked for there
  }
}

void tg_about_to_update(const void* address, int bytes) {
  poll(address);
  watch_for_change(address, bytes);
  const bool shared = u64(address) - u64(current->block->shared) < launch.shared_bytes;
  if (strict && !shared) expect_write(PendingWrite::ATOMIC, address, bytes, tg_now.site, OBSERVING);
}

// A fence in a loop makes plain loads read memory again, so the loop may be waiting for another thread.
void tg_model_memory_fence(const char* reach) {
  current->has_memory_fence = true;
  if (!strcmp(reach, "cta")) {
    current->has_block_fence = true;
  } else if (current->block->cluster->has_touched) {
    current->block->memory_fence.pass(*current);
    current->block->cluster->has_published = true;
  }
  poll(nullptr);
}

void tg_model_prefetch(unsigned long long) {}

void tg_model_move(int bytes, tg_place to, tg_place from) { store(to, load(from, bytes), bytes); }

void tg_model_load_global(int bytes, bool polls, tg_place to, tg_place from) {
  if (!polls) return tg_model_move(bytes, to, from);
  const u8* source = resolve(from, bytes, bytes, "reads");
  poll(source);
  if (is_contested(from.site)) note_global_atomic(touch(from.site, source, bytes, ATOMIC_READ), OBSERVING);
  store(to, source, bytes);
}

void tg_model_store_global(int bytes, bool signals, tg_place to, tg_place from) {
  if (!signals) return tg_model_move(bytes, to, from);
  u8* target = resolve(to, bytes, bytes, "writes");
  const u8* value = load(from, bytes);
  watch_for_change(target, bytes);
  if (is_contested(to.site)) note_global_atomic(touch(to.site, target, bytes, ATOMIC_WRITE, value), REPLACING);
  memmove(target, value, bytes);
}

void tg_model_zero(int bytes, tg_place to) {
  const u8 zeros[16] = {};
  store(to, zeros, bytes);
}

void tg_model_convert_pair(const char* type_name, tg_place to, float low, float high) {
  const Type& type = type_named(type_name);
  u8 pair[4];
  type.encode(pair, low);
  type.encode(pair + type.bytes, high);
  store(to, pair, 2 * type.bytes);
}

void tg_model_reduce_add(const char* type_name, int count, tg_place to, tg_place from) {
  const Type& type = type_named(type_name);
  const u32 bytes = count * type.bytes;
  const u8* terms = load(from, bytes);
  u8* sums = resolve(to, bytes, bytes, "updates");
  watch_for_change(sums, bytes);
  u8 totals[CHUNK];
  memcpy(totals, sums, bytes);
  for (u32 at = 0; at < bytes; at += type.bytes) accumulate(type, totals + at, type.decode(terms + at), true);
  if (is_contested(to.site)) note_global_atomic(touch(to.site, sums, bytes, ATOMIC_WRITE, totals), {});
  memcpy(sums, totals, bytes);
}

// The bytes move at once, but count as being written until the thread has waited for them.
void tg_model_cp_async(int bytes, tg_place to, tg_place from, bool valid) {
  const u8 zeros[16] = {};
  const u8* source = valid ? load(from, bytes) : zeros;
  u8* target = prepare_store(to, bytes);
  store_shared(*current, target, source, bytes, {IN_FLIGHT, current->agent, u64(to.site), WRITE});
  if (!tracking) return;
  const u8* watched = valid && is_contested(from.site) ? source : nullptr;
  current->copies.push_back(
      {shared_offset(target), u32(bytes), current->copy_groups.open(), to.site, watched, from.site});
}

void tg_model_cp_async_commit() { ++current->copy_groups.committed; }

void tg_model_cp_async_wait(int pending) { land_copies(current->copy_groups.wait(pending), nullptr); }
