// Finding races in shared memory, by remembering each cell's last write and the accesses since.

#include "machine.h"

namespace {

constexpr u32 bit(u32 kind) { return 1 << kind; }
constexpr u32 PLAIN_WRITES = bit(WRITE) | bit(ASYNC_WRITE), PLAIN_READS = bit(READ) | bit(ASYNC_READ);

// The kinds of access that must be ordered with one of this kind.
u32 rivals_of(u32 kind) {
  switch (kind) {
    case ATOMIC_READ: return PLAIN_WRITES;
    case ATOMIC_WRITE: return PLAIN_WRITES | PLAIN_READS;
    case READ:
    case ASYNC_READ: return PLAIN_WRITES | bit(ATOMIC_WRITE);
    default: return ~bit(NOTHING);
  }
}

u32 new_link(Block& block, Stamp stamp, u32 next) {
  if (!block.free_link) {
    block.free_link = block.links.size();
    block.links.emplace_back();
  }
  const u32 link = block.free_link;
  block.free_link = block.links[link].next;
  block.links[link] = {stamp, next};
  return link;
}

void unlink(Block& block, Cell& cell, u32& from) {
  const u32 link = from;
  from = block.links[link].next;
  block.links[link].next = block.free_link;
  block.free_link = link;
  --cell.length;
}

// Keeps only each agent's latest access of each kind.
void compact(Block& block, Cell& cell) {
  std::vector<u8> kinds_seen(block.cluster->agents);
  for (u32* from = &cell.later; *from;) {
    const Stamp stamp = block.links[*from].stamp;
    if (kinds_seen[stamp.agent] & bit(stamp.kind)) {
      unlink(block, cell, *from);
    } else {
      kinds_seen[stamp.agent] |= bit(stamp.kind);
      from = &block.links[*from].next;
    }
  }
  if (cell.length > 16u << cell.growth) ++cell.growth;
}

// Adds an access to a cell's list. It stands in for those that happened before it.
void append(Block& block, Cell& cell, const Observer& thread, Stamp stamp) {
  if (cell.later && block.links[cell.later].stamp == stamp) return;
  while (cell.later && block.links[cell.later].stamp.kind != WRITE && thread.knows(block.links[cell.later].stamp))
    unlink(block, cell, cell.later);
  if (!cell.later) cell.kinds = 0;
  cell.later = new_link(block, stamp, cell.later);
  cell.kinds |= bit(stamp.kind);
  if (++cell.length > 32u << cell.growth) compact(block, cell);
}

// Threads that write the value which is there already do not race. They join the list, as plain writes, and a
// reader need only come after one of them.
bool knows_the_value(const Block& block, const Cell& cell, const Observer& thread) {
  if (thread.knows(cell.write)) return true;
  for (u32 link = cell.kinds & bit(WRITE) ? cell.later : 0; link; link = block.links[link].next)
    if (block.links[link].stamp.kind == WRITE && thread.knows(block.links[link].stamp)) return true;
  return false;
}

const Stamp* unordered_in_list(const Block& block, const Cell& cell, const Observer& thread, u32 kinds) {
  for (u32 link = cell.kinds & kinds ? cell.later : 0; link; link = block.links[link].next) {
    const Stamp& stamp = block.links[link].stamp;
    if (bit(stamp.kind) & kinds && !thread.knows(stamp)) return &stamp;
  }
  return nullptr;
}

// Buffers share memory, and what one of them left there is no value of another.
bool holds_value(const Cell& cell, int site) {
  return cell.write.kind != NOTHING && site_at(cell.write.site).buffer == site_at(site).buffer;
}

// Checks that a thread may use a cell's value.
void check_read(const Thread& thread, const Block& block, const Cell& cell, u32 offset, Stamp stamp) {
  const u32 rivals = rivals_of(stamp.kind);
  if (bit(cell.write.kind) & rivals && !knows_the_value(block, cell, thread))
    fail_race(thread, block, offset, stamp, cell.write);
  if (const Stamp* rival = unordered_in_list(block, cell, thread, rivals & ~bit(WRITE)))
    fail_race(thread, block, offset, stamp, *rival);
  if (!holds_value(cell, stamp.site)) {
    if (!suspected && !launch.allows_unwritten && !buffer_at(stamp.site).special)
      suspect({int(stamp.site),
               who(thread) + " reads " + element_at(stamp.site, offset) + ", which nothing has written",
               "fill the buffer first or, if the value is never used, set TEGULA_EMULATOR_ALLOW=unwritten"});
  } else if (stamp.kind == ASYNC_READ && cell.write.kind != ASYNC_WRITE && thread.knows(cell.write) &&
             !thread.has_fenced(cell.write)) {
    fail(stamp.site,
         text("missing proxy fence: %s, issued by %s, reads %s, which %s wrote at @%d@",
              doer(*block.cluster, stamp).c_str(), who(thread).c_str(), element_at(stamp.site, offset).c_str(),
              doer(*block.cluster, cell.write).c_str(), int(cell.write.site)),
         "call fence_proxy_async after the write and before the barrier");
  }
}

// A bulk load may overtake the threads' own accesses to its bytes, reads too, unless a proxy fence lies between.
void check_refill(const Thread& thread, const Block& block, const Cell& cell, u32 offset, Stamp stamp) {
  const auto check = [&](Stamp earlier) {
    if (bit(earlier.kind) & (bit(NOTHING) | bit(ASYNC_READ) | bit(ASYNC_WRITE)) || thread.has_fenced(earlier)) return;
    fail(stamp.site,
         text("missing proxy fence: a bulk load, issued by %s, overwrites %s, which %s used at @%d@",
              who(thread).c_str(), element_at(stamp.site, offset).c_str(), doer(*block.cluster, earlier).c_str(),
              int(earlier.site)),
         "call fence_proxy_async after that access and before the barrier");
  };
  check(cell.write);
  for (u32 link = cell.later; link; link = block.links[link].next) check(block.links[link].stamp);
}

// Gives each piece of a chunk its own copy of the chunk's history.
void split(Block& block, Cell& chunk, Cell* pieces, u32 count) {
  for (Cell* piece = pieces; piece < pieces + count; ++piece) {
    *piece = chunk;
    piece->later = 0;
    for (u32 link = chunk.later, last = 0; link; link = block.links[link].next) {
      const u32 copy = new_link(block, block.links[link].stamp, 0);
      (last ? block.links[last].next : piece->later) = copy;
      last = copy;
    }
  }
  while (chunk.later) unlink(block, chunk, chunk.later);
  chunk.split = true;
}

// Visits the cells of an access within one chunk. Most accesses are whole chunks, which take one cell until a
// narrower access splits it, and again once one write has replaced all its pieces.
template <class Visit>
void each_cell(Block& block, u32 offset, u32 bytes, Visit visit) {
  Cell& chunk = block.chunks[offset / CHUNK];
  if (bytes == CHUNK && !chunk.split) return visit(chunk, offset);
  const u32 granule = launch.program->granule, shift = __builtin_ctz(granule), count = CHUNK >> shift;
  Cell* pieces = &block.pieces[offset / CHUNK * count];
  if (!chunk.split) split(block, chunk, pieces, count);
  for (u32 at = offset; at < offset + bytes; at += granule) visit(pieces[at % CHUNK >> shift], at);
  const auto alike = [&](const Cell& piece) { return !piece.later && piece.write == pieces->write; };
  if (bytes == CHUNK && std::all_of(pieces, pieces + count, alike)) chunk = *pieces;
}

// A read, or an atomic update.
void note_read(const Thread& thread, Block& block, u32 offset, u32 bytes, Stamp stamp) {
  each_cell(block, offset, bytes, [&](Cell& cell, u32 at) {
    check_read(thread, block, cell, at, stamp);
    append(block, cell, thread, stamp);
  });
}

void note_write(const Thread& thread, Block& block, u32 offset, u32 bytes, Stamp stamp, bool same_value) {
  const u32 rivals = rivals_of(stamp.kind);
  each_cell(block, offset, bytes, [&](Cell& cell, u32 at) {
    const bool clashes = bit(cell.write.kind) & rivals && !thread.knows(cell.write);
    const Stamp* rival = clashes ? &cell.write : unordered_in_list(block, cell, thread, rivals);
    const bool joins = holds_value(cell, stamp.site) && (rival ? same_value : stamp.kind == ATOMIC_WRITE);
    if (joins) {
      if (stamp.epoch != IN_FLIGHT) append(block, cell, thread, stamp);
      return;
    }
    if (rival) fail_race(thread, block, at, stamp, *rival);
    if (stamp.kind == ASYNC_WRITE) check_refill(thread, block, cell, at, stamp);
    while (cell.later) unlink(block, cell, cell.later);
    cell = {stamp, 0, 0, 0, 0, false};
  });
}

// A thread's asynchronous copy has landed, or will have when `stamp` is known.
void note_landing(const Thread& thread, const AsyncCopy& copy, Stamp stamp) {
  each_cell(*thread.block, copy.offset, copy.bytes, [&](Cell& cell, u32) {
    if (cell.write.epoch == IN_FLIGHT && cell.write.agent == thread.agent) cell.write = stamp;
    else append(*thread.block, cell, thread, stamp);
  });
}

}  // namespace
