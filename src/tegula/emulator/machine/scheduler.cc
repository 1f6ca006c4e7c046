// Running a grid. Clusters start in ascending order, and a later one starts early only if the others wait for it.

#include <pthread.h>

#include <deque>

#include "machine.h"

tg_state tg_now;
volatile int tg_attention;

namespace {

constexpr u32 POLLS_PER_TURN = 16;
constexpr u32 IDLE_ROUNDS_BEFORE_DEADLOCK = 1 << 12;
constexpr u32 ROUNDS_BEFORE_NEXT_CLUSTER = 64;
constexpr u64 MOST_RESIDENT_THREADS = 132 * 2048;  // what an H100 holds
constexpr u32 SHARED_ALIGNMENT = 1024;
constexpr size_t STACK_MARGIN = 256 << 10;
constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGINT};

Context caller, scheduler;
Stacks stacks;
std::vector<std::unique_ptr<Cluster>> resident;
u64 clusters_started, random_state, ticks;
std::deque<Thread*> ready;
std::vector<Thread*> spinning;
bool progressed;

// The last place that an atomic may have changed, and what it held before.
struct {
  const void* address;
  int bytes;
  u8 before[16];
} watched;

u64 random_number() {
  random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
  return random_state >> 33;
}

void abandon_launch() {
  Context abandoned;
  abandoned.switch_to(caller);
  __builtin_unreachable();
}

void suspend() {
  Thread& thread = *current;
  thread.site = tg_now.site;
  thread.fiber.context.switch_to(scheduler);
  tg_now.site = thread.site;
}

// The thread has put itself where something will wake it, which may have happened already.
void wait_for(const char* what) {
  current->awaits = what;
  suspend();
}

void wake(Thread& thread) {
  thread.state = Thread::READY;
  ready.push_back(&thread);
}

void wake_all(std::vector<Thread*>& threads) {
  for (Thread* thread : threads) wake(*thread);
  threads.clear();
}

void yield() {
  wake(*current);
  suspend();
}

void watch_for_change(const void* address, int bytes) {
  progressed |= watched.address && memcmp(watched.address, watched.before, watched.bytes);
  watched.address = address;
  watched.bytes = bytes;
  if (address) memcpy(watched.before, address, bytes);
}

// A thread that keeps looking at memory lets the others run. One that looks somewhere new is not stuck.
void poll(const void* address) {
  Thread& thread = *current;
  if (const u64 place = u64(address); place && (place < thread.lowest_polled || place > thread.highest_polled)) {
    thread.lowest_polled = std::min(thread.lowest_polled, place);
    thread.highest_polled = std::max(thread.highest_polled, place);
    progressed = true;
  }
  if (++thread.polls % POLLS_PER_TURN == 0) {
    thread.state = Thread::SPINNING;
    spinning.push_back(&thread);
    suspend();
  } else if (launch.seed && random_number() % 2) {
    yield();
  }
}

void run_thread() {
  launch.program->entry(launch.arguments);
  Thread& thread = *current;
  Block& block = *thread.block;
  check_stores_read(thread);
  if (tracking) block.exited.release(thread);
  thread.state = Thread::EXITED;
  --block.live;
  --block.cluster->live;
  progressed = true;
  leave_warp(thread);
  leave_barriers(thread);
  if (!block.live) {
    confirm_suspicion(block);
    check_nothing_incoming(block);
  }
  suspend();
}

void start_block(Cluster& cluster, u32 rank) {
  Block& block = cluster.blocks[rank];
  block.cluster = &cluster;
  block.rank = rank;
  block.id = block_id(u64(cluster.number) * launch.cluster + rank);
  block.live = launch.threads;
  block.live_warps = (launch.threads + 31) / 32;
  if (launch.shared_bytes) {
    const u32 bytes = launch.shared_bytes + SHARED_ALIGNMENT;  // a swizzle may reach past the end
    block.storage.assign(bytes + SHARED_ALIGNMENT, 0xff);      // a NaN in every type of float
    block.shared = block.storage.data() + -u64(block.storage.data()) % SHARED_ALIGNMENT;
    if (tracking) {
      block.chunks.resize(bytes / CHUNK);
      block.pieces.reset(new Cell[bytes / launch.program->granule]);
    }
  }
  block.threads.resize(launch.threads);
  for (u32 index = 0; index < launch.threads; ++index) {
    Thread& thread = block.threads[index];
    thread.block = &block;
    thread.index = index;
    thread.agent = rank * launch.threads + index;
    if (index % 32 == 0) {
      const u32 lanes = ALL_LANES >> (32 - std::min(launch.threads - index, 32u));
      block.warps.push_back({&thread, lanes, 0, u32(launch.program->registers)});
    }
    wake(thread);
  }
}

bool start_cluster() {
  const u64 threads = launch.threads * launch.cluster;
  const u64 clusters = on_trial ? doubted_clusters.size() : blocks_in_grid() / launch.cluster;
  if (clusters_started == clusters || (resident.size() + 1) * threads > MOST_RESIDENT_THREADS) return false;
  Cluster& cluster = *resident.emplace_back(new Cluster());
  cluster.blocks.resize(launch.cluster);
  cluster.number = on_trial ? doubted_clusters[clusters - 1 - clusters_started] : clusters_started;
  ++clusters_started;
  cluster.live = cluster.agents = threads;
  if (strict) enter_cluster(cluster);
  for (u32 rank = 0; rank < launch.cluster; ++rank) start_block(cluster, rank);
  return true;
}

void run_next() {
  if (launch.seed) std::swap(ready.front(), ready[random_number() % ready.size()]);
  Thread& thread = *(current = ready.front());
  ready.pop_front();
  if (tg_attention) tg_attend();
  tg_now.thread.x = thread.index;
  tg_now.block = thread.block->id;
  tg_now.shared = thread.block->shared;
  if (!thread.fiber.stack) stacks.start(thread.fiber, thread.index, run_thread);
  scheduler.switch_to(thread.fiber.context);
  if (thread.state != Thread::EXITED) return;
  stacks.finish(thread.fiber);
  const Cluster* cluster = thread.block->cluster;
  if (cluster->live) return;
  if (strict) parties[cluster->number].finished = true;
  watch_for_change(nullptr, 0);
  resident.erase(
      std::find_if(resident.begin(), resident.end(), [&](const auto& each) { return each.get() == cluster; }));
}

// A round ends when every thread is waiting or spinning.
void run_grid() {
  const size_t together = launch.seed && !on_trial ? launch.multiprocessors : 1;
  for (u32 round = 1, idle_rounds = 0;; ++round) {
    do {
      while (resident.size() < together && start_cluster()) continue;
      if (resident.empty()) return;
      if (!ready.empty()) run_next();
    } while (!ready.empty() || resident.empty());
    watch_for_change(nullptr, 0);
    idle_rounds = std::exchange(progressed, false) ? 0 : idle_rounds + 1;
    const bool needs_more =
        spinning.empty() ? launch.cooperative : idle_rounds || round % ROUNDS_BEFORE_NEXT_CLUSTER == 0;
    if (needs_more && start_cluster()) idle_rounds = 0;
    else if (on_trial && (needs_more || spinning.empty())) return;  // they wait for blocks that are not on trial
    else if (spinning.empty() || idle_rounds > IDLE_ROUNDS_BEFORE_DEADLOCK) fail_deadlock(resident);
    wake_all(spinning);
  }
}

// An address that the checks had to trust may still be wild, and a loop may be endless. The process survives both.
pthread_t launcher;
bool catches_signals;
struct sigaction earlier_actions[std::size(SIGNALS)];

void restore_signals() {
  if (!std::exchange(catches_signals, false)) return;
  for (size_t n = 0; n < std::size(SIGNALS); ++n) sigaction(SIGNALS[n], &earlier_actions[n], nullptr);
}

void on_signal(int number, siginfo_t* info, void*) {
  if (number == SIGINT) {
    tg_attention = interrupted = true;
    return;
  }
  if (!pthread_equal(pthread_self(), launcher)) return restore_signals();  // it recurs, for its own handler
  if (number == SIGFPE) fail(tg_now.site, who(*current) + " divides an integer by zero");
  const bool named = current->site >= 0 && site_at(current->site).buffer >= 0;
  fail(current->site,
       text("out of bounds: %s accesses the address %p, where there is no memory%s", who(*current).c_str(),
            info->si_addr, named ? text(", through `%s`", buffer_at(current->site).name).c_str() : ""));
}

void catch_signals() {
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_NODEFER;
  launcher = pthread_self();
  catches_signals = true;
  for (size_t n = 0; n < std::size(SIGNALS); ++n) {
    sigaction(SIGNALS[n], nullptr, &earlier_actions[n]);
    if (earlier_actions[n].sa_handler != SIG_IGN) sigaction(SIGNALS[n], &action, nullptr);
  }
}

void run_scheduler() {
  try {
    run_grid();
  } catch (const std::bad_alloc&) {
    fault = {-1, "the emulator ran out of memory", "launch fewer blocks that wait for each other"};
  }
  abandon_launch();
}

void end_run() {
  restore_signals();
  resident.clear();
  ready.clear();
  spinning.clear();
  described_at.clear();
}

// Runs the grid, or those of its clusters that are on trial, to the end or to the first fault.
void run() {
  tg_now = {{}, {}, {launch.threads, 1, 1}, launch.grid, nullptr, -1};
  suspected = nullptr;
  watched = {};
  clusters_started = 0;
  random_state = launch.seed;
  grid_barrier = {blocks_in_grid(), {}, 0, 0};
  stacks.reset(2 * size_t(launch.program->local_bytes) + STACK_MARGIN);
  if (strict) forget_global_accesses();

  static std::vector<char> scheduler_stack(STACK_MARGIN);
  scheduler.prepare(scheduler_stack.data(), scheduler_stack.size(), run_scheduler);
  catch_signals();
  caller.switch_to(scheduler);
  end_run();
  if (std::exchange(interrupted, false)) raise(SIGINT);
}

// Memory ends as the launch itself left it.
void run_trial() {
  const Pages results = std::move(pages);
  swap_originals(results);
  on_trial = true;
  run();
  on_trial = false;
  swap_originals(pages);
  swap_originals(results);
  if (fault.message.empty()) return;
  const tg_dim3 first = block_id(u64(doubted_clusters.back()) * launch.cluster);
  fault.message += text(", if block (%u, %u, %u) runs first", first.x, first.y, first.z);
}

}  // namespace

void tg_attend() {
  tg_attention = false;
  begin_work();
  if (interrupted) fail(current->site, "the launch was interrupted");
}

// Time is a count of how often it has been asked for. A loop that watches it may end by itself, so it is no deadlock.
long long tg_model_clock() {
  poll(nullptr);
  progressed = true;
  return ticks += 1000;
}

unsigned long long tg_model_global_timer() { return tg_model_clock(); }

void tg_model_nanosleep(unsigned nanoseconds) {
  ticks += nanoseconds;
  poll(nullptr);
}

struct Report {
  int site;
  const char *message, *hint;
};

// Gives whether the kernel ran to its end. If not, the report holds until the next launch.
extern "C" bool tg_launch(const Launch* wanted, Report* report) {
  begin_work();
  launch = *wanted;
  strict = launch.program->checked && launch.strict;
  tracking = strict || (launch.program->checked && launch.shared_bytes && !launch.allows_races);
  fault = {};
  doubted_sites.clear();
  doubted_clusters.clear();
  find_extents();
  run();
  if (fault.message.empty() && !doubted_clusters.empty() && may_be_tried()) run_trial();
  if (strict) forget_global_accesses();
  *report = {fault.site, fault.message.c_str(), fault.hint.c_str()};
  end_work();
  return fault.message.empty();
}
