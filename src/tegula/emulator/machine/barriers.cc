// The barriers of blocks, clusters and grids, and the hand-over of registers between warps.

#include "machine.h"

namespace {

constexpr u32 EVERY_WARP = 0;

struct Arrival {
  u32 id, warps;
  bool waits, holds;
  u32 count, holding;
};

// The hardware counts warps, and a barrier of the whole block does not wait for those that have exited.
void try_barrier(Block& block, NamedBarrier& barrier) {
  const bool whole = barrier.expected == EVERY_WARP;
  if (!barrier.warps || barrier.warps < (whole ? block.live_warps : barrier.expected)) return;
  if (whole) {
    confirm_suspicion(block);
    barrier.gathered.add(block.exited.clock());
  }
  const Clock clock = barrier.gathered.take();
  for (Thread* thread : barrier.waiters) {
    Arrival& arrival = *static_cast<Arrival*>(thread->operands);
    thread->others = clock;
    arrival.count = barrier.count;
    arrival.holding = barrier.holding;
  }
  wake_all(barrier.waiters);
  barrier.warps = barrier.count = barrier.holding = 0;
}

void arrive_as_warp(Warp& warp, u32 lanes) {
  const Thread& first = warp.lanes[__builtin_ctz(lanes)];
  const Arrival arrival = warp.operands<Arrival>(first.lane());
  NamedBarrier& barrier = first.block->barriers[arrival.id];
  if (barrier.warps && barrier.expected != arrival.warps)
    fail(first.site, text("%s arrives at barrier %u with another count of threads than the warps before it",
                          who(first).c_str(), arrival.id));
  EACH_LANE(lane, lanes) {
    Thread& thread = warp.lanes[lane];
    const Arrival& own = warp.operands<Arrival>(lane);
    if (own.id != arrival.id)
      fail(first.site, text("%s arrives at barrier %u here, while thread %u of the same warp is at barrier %u at @%d@",
                            who(first).c_str(), arrival.id, thread.index, own.id, thread.site));
    if (tracking) barrier.gathered.release(thread);
    ++barrier.count;
    barrier.holding += own.holds;
    if (own.waits) barrier.waiters.push_back(&thread);
    else wake(thread);
  }
  barrier.expected = arrival.warps;
  ++barrier.warps;
  try_barrier(*first.block, barrier);
}

Arrival meet_block(bool holds) {
  Arrival arrival{0, EVERY_WARP, true, holds, 0, 0};
  converge(ALL_LANES, "the rest of the block to reach a barrier", arrive_as_warp, &arrival);
  return arrival;
}

void meet_some(u32 id, u32 threads, bool waits) {
  if (id >= 16 || !threads || threads % 32)
    fail(tg_now.site, text("%s uses barrier %u for %u threads", who(*current).c_str(), id, threads),
         "barriers are numbered 0 to 15, and count whole warps");
  Arrival arrival{id, threads / 32, waits, false, 0, 0};
  if (id == 0 && arrival.warps == current->block->live_warps) arrival.warps = EVERY_WARP;
  converge(ALL_LANES, "other threads to reach a named barrier", arrive_as_warp, &arrival);
}

void try_cluster_barrier(Cluster& cluster) {
  if (!cluster.arrived || cluster.arrived < cluster.live) return;
  for (const Block& block : cluster.blocks) cluster.gathered.add(block.exited.clock());
  cluster.passed.publish(cluster.gathered.take());
  cluster.arrived = 0;
  ++cluster.barriers_passed;
  wake_all(cluster.waiters);
}

struct {
  u64 missing;
  std::vector<Thread*> waiters;
  EventId gathered, passed;
} grid_barrier;

u64 blocks_in_grid() { return u64(launch.grid.x) * launch.grid.y * launch.grid.z; }

// The warps of a block share what they started with.
bool registers_suffice(const Warp& asker, u32 count) {
  const std::vector<Warp>& warps = current->block->warps;
  u32 total = 0;
  for (const Warp& warp : warps) total += &warp == &asker ? count : warp.live ? warp.registers : 0;
  return total <= warps.size() * launch.program->registers;
}

void leave_barriers(Thread& thread) {
  Block& block = *thread.block;
  Cluster& cluster = *block.cluster;
  if (!thread.warp().live) {
    --block.live_warps;
    wake_all(block.short_of_registers);
    for (NamedBarrier& barrier : block.barriers) try_barrier(block, barrier);
  }
  cluster.arrived -= thread.cluster_arrivals > cluster.barriers_passed;
  try_cluster_barrier(cluster);
}

}  // namespace

void tg_model_sync_threads() { meet_block(false); }
int tg_model_sync_threads_and(bool holds) { return meet_block(!holds).holding == 0; }
int tg_model_sync_threads_or(bool holds) { return meet_block(holds).holding != 0; }
int tg_model_sync_threads_count(bool holds) { return meet_block(holds).holding; }
void tg_model_barrier_sync(unsigned id, unsigned count) { meet_some(id, count, true); }
void tg_model_barrier_arrive(unsigned id, unsigned count) { meet_some(id, count, false); }

int tg_model_cluster_rank() { return current->block->rank; }

void tg_model_cluster_arrive() {
  Cluster& cluster = *current->block->cluster;
  if (current->cluster_arrivals++ > cluster.barriers_passed)
    fail(tg_now.site, who(*current) + " arrives at the cluster's barrier twice without waiting for it");
  if (tracking) cluster.gathered.release(*current);
  ++cluster.arrived;
  try_cluster_barrier(cluster);
}

void tg_model_cluster_wait() {
  Cluster& cluster = *current->block->cluster;
  if (current->cluster_arrivals > cluster.barriers_passed) {
    cluster.waiters.push_back(current);
    current->state = Thread::WAITING;
    wait_for("the rest of the cluster to reach its barrier");
  }
  cluster.passed.tell(*current);
}

void tg_model_cluster_sync() {
  tg_model_cluster_arrive();
  tg_model_cluster_wait();
}

void tg_model_grid_sync() {
  if (!launch.cooperative) fail(tg_now.site, who(*current) + " waits for the grid, but the launch is not cooperative");
  meet_block(false);
  if (current->index == 0) {
    grid_barrier.waiters.push_back(current);
    current->state = Thread::WAITING;
    if (strict) grid_barrier.gathered = release(grid_barrier.gathered, false);
    if (--grid_barrier.missing == 0) {
      grid_barrier.passed = grid_barrier.gathered;
      grid_barrier.missing = blocks_in_grid();
      wake_all(grid_barrier.waiters);
    }
    wait_for("the rest of the grid to reach its barrier");
    if (strict) acquire(grid_barrier.passed, false);
  }
  meet_block(false);
}

// Kernels run one after another, so the one before has always finished.
void tg_model_grid_dependency_wait() {}
void tg_model_grid_dependency_launch() {}

void tg_model_set_max_registers(int count, bool increase) {
  Block& block = *current->block;
  while (increase && !registers_suffice(current->warp(), count)) {
    block.short_of_registers.push_back(current);
    current->state = Thread::WAITING;
    wait_for("other warps to give up registers");
  }
  current->warp().registers = count;
  if (!increase) wake_all(block.short_of_registers);
}
