// Putting faults into words.

#include <cstdarg>
#include <cstdio>

#include "machine.h"

namespace {

Fault fault;

// A read of memory that nothing has written is reported a little later. If a write races with it by then, that is
// the better report, since it names both lines.
Fault suspicion;
const Block* suspected;

std::string text(const char* format, ...) {
  char line[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(line, sizeof line, format, arguments);
  va_end(arguments);
  return line;
}

std::string name_of(const Block& block) { return text("block (%u, %u, %u)", block.id.x, block.id.y, block.id.z); }

std::string who(const Thread& thread) { return text("thread %u of %s", thread.index, name_of(*thread.block).c_str()); }

void fail(int site, const std::string& message, const std::string& hint) {
  fault = suspected ? suspicion : Fault{site, message, hint};
  abandon_launch();
}

void suspect(Fault found) {
  suspicion = std::move(found);
  suspected = current->block;
}

void confirm_suspicion(const Block& block) {
  if (suspected == &block) fail(-1, "");
}

// The element of shared memory at an offset, under the name that a site has for it.
std::string element_at(int site, u32 offset) {
  const tg_buffer& buffer = buffer_at(site);
  const int element = (int(offset) - buffer.position) / site_at(site).element_bytes;
  return text("element %d of shared buffer `%s`", element, buffer.name);
}

// The agent behind an access, as the subject of a sentence.
std::string doer(const Cluster& cluster, Stamp stamp) {
  if (stamp.agent < launch.threads * launch.cluster) {
    const Thread& thread = cluster.blocks[stamp.agent / launch.threads].threads[stamp.agent % launch.threads];
    return (stamp.epoch == IN_FLIGHT ? "an asynchronous copy by " : "") + who(thread);
  }
  if (stamp.kind != ASYNC_READ) return stamp.kind == ASYNC_WRITE ? "a bulk load" : "an asynchronous copy";
  for (const Block& block : cluster.blocks)
    for (const Warpgroup& group : block.groups)
      if (group.products.agent == stamp.agent) return text("a product of warpgroup %d", int(&group - block.groups));
  return "a bulk store";
}

bool writes(u32 kind) { return kind == WRITE || kind == ATOMIC_WRITE || kind == ASYNC_WRITE; }

void fail_race(const Thread& thread, const Block& block, u32 offset, Stamp now, Stamp earlier) {
  const Cluster& cluster = *block.cluster;
  const bool by_thread = earlier.agent < launch.threads * launch.cluster && earlier.epoch != IN_FLIGHT;
  std::string subject = doer(cluster, now), other = text(writes(earlier.kind) ? "writes" : "reads");
  if (now.agent != thread.agent) subject += ", issued by " + who(thread) + ",";
  const bool same_buffer = site_at(earlier.site).buffer == site_at(now.site).buffer;
  other += same_buffer ? " it" : text(" the same bytes as `%s`", buffer_at(earlier.site).name);
  suspected = nullptr;
  fail(now.site,
       text("race on %s%s: %s %s it here, and %s %s at @%d@, with nothing to order the two",
            element_at(now.site, offset).c_str(), &block == thread.block ? "" : (" in " + name_of(block)).c_str(),
            subject.c_str(), writes(now.kind) ? "writes" : "reads", doer(cluster, earlier).c_str(), other.c_str(),
            int(earlier.site)),
       by_thread ? "put a barrier between them"
                 : "wait for the asynchronous operation to finish, and then synchronize with the thread that waited");
}

std::string awaited_by(const Thread& thread) {
  if (thread.state == Thread::SPINNING) return "a value in memory to change";
  const MBarrier* barrier = thread.awaited;
  if (!barrier) return thread.awaits;
  u32 offset = 0;
  for (const auto& [place, other] : thread.block->mbarriers)
    if (&other == barrier) offset = place;
  std::string lacking = text("%d of its %d arrivals", barrier->pending, barrier->expected);
  if (barrier->bytes > 0) lacking += text(" and %d bytes", barrier->bytes);
  if (barrier->bytes < 0) lacking += text(" and has got %d bytes more than it expects", -barrier->bytes);
  return text("the mbarrier in %s, whose phase %u lacks %s", element_at(barrier->init.site, offset).c_str(),
              barrier->phases, lacking.c_str());
}

// A line for each run of a block's threads that are in the same plight.
std::string plight_of(const Block& block, int& site) {
  constexpr int MOST_LINES = 12;
  const auto plight = [](const Thread& thread) {
    if (thread.state == Thread::EXITED) return text("exited");
    return text("at @%d@, waiting for ", thread.site) + awaited_by(thread);
  };
  std::string lines;
  int count = 0;
  for (u32 first = 0, end; first < launch.threads && count++ < MOST_LINES; first = end) {
    const std::string shared = plight(block.threads[first]);
    for (end = first + 1; end < launch.threads && plight(block.threads[end]) == shared;) ++end;
    if (site < 0 && block.threads[first].state != Thread::EXITED) site = block.threads[first].site;
    const std::string threads = end - first == 1 ? text("thread %u", first) : text("threads %u-%u", first, end - 1);
    lines += "\n  " + threads + " of " + name_of(block) + ": " + shared;
  }
  return count > MOST_LINES ? lines + "\n  ..." : lines;
}

[[noreturn]] void fail_deadlock(const std::vector<std::unique_ptr<Cluster>>& resident) {
  constexpr int MOST_BLOCKS = 4;
  std::string message = "deadlock: no thread can go on";
  int site = -1, count = 0;
  for (const auto& cluster : resident)
    for (const Block& block : cluster->blocks)
      if (block.live && count++ < MOST_BLOCKS) message += plight_of(block, site);
  fail(site, count > MOST_BLOCKS ? message + text("\n  and %d more blocks", count - MOST_BLOCKS) : message);
}

}  // namespace

void tg_assert_failed(const char* message, const char*, int) {
  fail(tg_now.site, "assertion failed in " + who(*current) + ": " + message);
}
