// The copy engine. Its bytes move at once, but their place in shared memory stays busy until the copy is waited for.

#include "machine.h"

// A tensor map, as Python describes it. Dimensions run from the innermost, and strides are in bytes.
struct TensorMap {
  u64 address, shape[5], strides[5];
  u32 box[5], rank, element_bytes, swizzle;
  char type_name[8];
};

namespace {

// The swizzles exchange 16-byte chunks within rows of 32, 64 or 128 bytes, by bits 7 and up of the address.
u32 swizzled(u32 address, u32 swizzle) {
  return swizzle ? address ^ ((address >> 7) & (swizzle / CHUNK - 1)) << 4 : address;
}

class Transfer {
 public:
  Transfer(const tg_tensor_map* handle, int rank, tg_place shared, bool store, const int (&corner)[5])
      : map_(*static_cast<const TensorMap*>(handle->description)), corner_(corner), store_(store) {
    if (u32(rank) != map_.rank)
      fail(shared.site, text("a bulk copy gives %d coordinates for a tensor of rank %u", rank, map_.rank));
    if (i64(corner[0]) * map_.element_bytes % CHUNK)
      fail(shared.site,
           text("misaligned access: a bulk copy by %s starts at column %d, which is no multiple of 16 bytes",
                who(*current).c_str(), corner[0]));
    bytes = map_.element_bytes;
    for (u32 axis = 0; axis < map_.rank; ++axis) bytes *= map_.box[axis];
    offset_ = shared_offset(resolve(shared, bytes, 128, store ? "stores from" : "loads into"));
    // A map may start before its tensor, where every copy has a corner that makes up for that.
    u64 start = map_.address;
    for (u32 axis = 0; axis < map_.rank; ++axis)
      start += std::clamp<i64>(corner[axis], 0, map_.shape[axis] - 1) * map_.strides[axis];
    tensor_ = tensor_around(start);
    if (!tensor_.name) tensor_ = tensor_around(map_.address);
    contested_ = is_contested(tensor_);
  }

  u32 bytes;

  // Checks an access to global memory, which writes `value` if there is one.
  void note(const u8* address, u32 count, Stamp stamp, const u8* value) const {
    if (!contested_ || !count) return;
    if (value) note_global<ASYNC_WRITE>({address, count, map_.element_bytes, stamp, value});
    else note_global<ASYNC_READ>({address, count, map_.element_bytes, stamp});
  }

  void note_sums(const u8* address, int site, const u8* totals) const {
    if (contested_)
      note_global_atomic({address, CHUNK, map_.element_bytes, current->stamp(site, ATOMIC_WRITE), totals}, {});
  }

  // Calls `visit(shared offset, global address, bytes inside the tensor)` for each 16 bytes of the box.
  template <class Visit>
  void each_chunk(Visit visit) const {
    const u32 row_bytes = map_.box[0] * map_.element_bytes;
    const i64 start = i64(corner_[0]) * map_.element_bytes, width = map_.shape[0] * map_.element_bytes;
    for (u32 row = 0; row < bytes / row_bytes; ++row) {
      u64 address = map_.address;
      bool inside = true;
      for (u32 axis = 1, rest = row; axis < map_.rank; rest /= map_.box[axis++]) {
        const u64 coordinate = i64(corner_[axis]) + rest % map_.box[axis];
        inside &= coordinate < map_.shape[axis];
        address += coordinate * map_.strides[axis];
      }
      for (u32 within = 0; within < row_bytes; within += CHUNK) {
        const i64 column = start + within;
        u32 valid = inside && column >= 0 ? std::clamp<i64>(width - column, 0, CHUNK) : 0;
        if (valid && store_) valid = CHUNK;  // as on an H100: a load stops at the row's last element, a store does not
        if (valid && launch.program->checked) check(address + column, valid);
        const u32 place = swizzled(SHARED_WINDOW + offset_ + row * row_bytes + within, map_.swizzle) - SHARED_WINDOW;
        visit(place, reinterpret_cast<u8*>(address + column), valid);
      }
    }
  }

  // As on an H200, where a load that finds nothing inside its map touches the map's first byte instead.
  void check_start() const {
    if (launch.program->checked && tensor_.name && !tensor_around(map_.address).name)
      fail(tg_now.site, "out of bounds: a bulk copy by " + who(*current) +
                            " lies wholly outside its tensor map, which does not start inside `" + tensor_.name + "`");
  }

 private:
  void check(u64 address, u32 count) const {
    if (address < tensor_.first || address + count > tensor_.end)
      fail(tg_now.site,
           text("out of bounds: a bulk copy by %s reaches byte %lld of global buffer `%s`, which has %llu",
                who(*current).c_str(), i64(address - tensor_.first), tensor_.name, tensor_.end - tensor_.first));
  }

  const TensorMap& map_;
  const int (&corner_)[5];
  const bool store_;
  u32 offset_;
  Span tensor_;
  bool contested_;
};

void load_into(Block& block, const Transfer& transfer, tg_place to, tg_place barrier_place) {
  MBarrier& barrier = barrier_at(barrier_place, block, true);
  const Stamp stamp = barrier.stamp(to.site, ASYNC_WRITE);
  bool found = false;
  transfer.each_chunk([&](u32 offset, const u8* source, u32 valid) {
    found |= valid > 0;
    if (tracking) note_write(*current, block, offset, CHUNK, stamp, false);
    transfer.note(source, valid, barrier.stamp(to.site, ASYNC_READ), nullptr);
    memset(block.shared + offset, 0, CHUNK);
    if (valid) memcpy(block.shared + offset, source, valid);
  });
  if (!found) transfer.check_start();
  if (tracking) barrier.last_copy = stamp;
  count_bytes(barrier, -int(transfer.bytes));
}

void check_stores_read(const Thread& thread) {
  if (thread.last_store.kind != NOTHING && !thread.knows(thread.last_store))
    fail(thread.last_store.site,
         text("%s exits while its bulk store may still be reading shared buffer `%s`", who(thread).c_str(),
              buffer_at(thread.last_store.site).name),
         "commit the store, and wait for it before the end of the kernel");
}

Transfer start_store(int rank, const tg_tensor_map* map, tg_place from, const int (&corner)[5]) {
  if (*std::min_element(corner, corner + 5) < 0)
    fail(from.site, "out of bounds: a bulk store by " + who(*current) + " starts at a negative coordinate");
  const Transfer transfer(map, rank, from, true, corner);
  Thread& thread = *current;
  Block& block = *thread.block;
  if (tracking) {
    if (thread.stores.agent < 0) thread.stores.agent = block.cluster->agents++;
    thread.last_store = {thread.store_groups.open(), u64(thread.stores.agent), u64(from.site), ASYNC_READ};
    transfer.each_chunk(
        [&](u32 offset, u8*, u32 valid) { note_read(thread, block, offset, valid, thread.last_store); });
  }
  return transfer;
}

}  // namespace

void tg_model_tma_load(int rank, tg_place to, const tg_tensor_map* map, tg_place barrier, int c0, int c1, int c2,
                       int c3, int c4) {
  tg_model_tma_load_multicast(rank, to, map, barrier, 1 << current->block->rank, c0, c1, c2, c3, c4);
}

void tg_model_tma_load_multicast(int rank, tg_place to, const tg_tensor_map* map, tg_place barrier,
                                 unsigned short blocks, int c0, int c1, int c2, int c3, int c4) {
  const int corner[5] = {c0, c1, c2, c3, c4};
  const Transfer transfer(map, rank, to, false, corner);
  EACH_LANE(block, blocks) load_into(block_of_rank(block), transfer, to, barrier);
}

void tg_model_tma_store(int rank, const tg_tensor_map* map, tg_place from, int c0, int c1, int c2, int c3, int c4) {
  const int corner[5] = {c0, c1, c2, c3, c4};
  const Transfer transfer = start_store(rank, map, from, corner);
  Thread& thread = *current;
  Block& block = *thread.block;
  if (strict && thread.store_writes.agent < 0) thread.store_writes.agent = block.cluster->agents++;
  const Stamp stamp{thread.store_groups.open(), u64(thread.store_writes.agent), u64(from.site), ASYNC_WRITE};
  transfer.each_chunk([&](u32 offset, u8* target, u32 valid) {
    transfer.note(target, valid, stamp, block.shared + offset);
    if (valid) memcpy(target, block.shared + offset, valid);
  });
}

void tg_model_tma_add(int rank, const tg_tensor_map* map, tg_place from, int c0, int c1, int c2, int c3, int c4) {
  const int corner[5] = {c0, c1, c2, c3, c4};
  const Transfer transfer = start_store(rank, map, from, corner);
  const Type& type = type_named(static_cast<const TensorMap*>(map->description)->type_name);
  transfer.each_chunk([&](u32 offset, u8* sums, u32 valid) {
    if (!valid) return;
    watch_for_change(sums, CHUNK);
    u8 totals[CHUNK];
    memcpy(totals, sums, CHUNK);
    const u8* terms = current->block->shared + offset;
    for (u32 at = 0; at < CHUNK; at += type.bytes) accumulate(type, totals + at, type.decode(terms + at), true);
    transfer.note_sums(sums, from.site, totals);
    memcpy(sums, totals, CHUNK);
  });
}

void tg_model_tma_store_commit() { ++current->store_groups.committed; }

void tg_model_tma_store_wait(int pending, bool read_only) {
  Groups& groups = current->store_groups;
  current->stores.tell(*current, groups.wait(pending));
  if (!read_only && groups.committed > u32(pending)) current->store_writes.tell(*current, groups.committed - pending);
}

void tg_model_tma_prefetch(const tg_tensor_map*) {}
