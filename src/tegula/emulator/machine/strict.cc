// Finding races in global memory: which accesses must be ordered, given the values that they write.

#include "machine.h"

namespace {

// The tensor and the element at an address, by the name that a site uses if several tensors hold it.
std::string global_element(const u8* place, u32 element_bytes, const char* name) {
  const u64 address = u64(place);
  const Span* holder = nullptr;
  for (const Span* tensor = launch.tensors; tensor < launch.tensors + launch.tensor_count; ++tensor)
    if (tensor->first && tensor->first <= address && address < tensor->end && (!holder || !strcmp(tensor->name, name)))
      holder = tensor;
  if (!holder) return text("the global address %p", place) + (*name ? text(", through `%s`", name) : "");
  return text("element %llu of global buffer `%s`", (address - holder->first) / element_bytes, holder->name);
}

const char* global_name(const Access& access) {
  const int site = access.stamp.site;
  return site_at(site).buffer >= 0 && buffer_at(site).scope == TG_GLOBAL ? buffer_at(site).name : "";
}

u64 block_number(const Access& access) { return u64(access.cluster) * launch.cluster + access.issuer / launch.threads; }

bool is_bulk(const Access& access) { return access.stamp.kind == ASYNC_READ || access.stamp.kind == ASYNC_WRITE; }
bool is_atomic(const Access& access) { return access.stamp.kind == ATOMIC_READ || access.stamp.kind == ATOMIC_WRITE; }

// Triton has no volatile store, so its look-back scans publish a word by one that goes past the cache. The memory model
// promises nothing for that, but the store is made once and whole, as a relaxed atomic would be.
bool may_be_polled(const Access& write) { return site_at(write.stamp.site).manner.uncached; }

// As in "thread 3 of block (1, 0, 0) writes it".
std::string deed(const Access& access) {
  const tg_dim3 id = block_id(block_number(access));
  const bool writing = writes(access.stamp.kind);
  const char* engine = !is_bulk(access) ? "" : writing ? "a bulk store by " : "a bulk load by ";
  return text("%sthread %u of block (%u, %u, %u) %s it%s", engine, access.issuer % launch.threads, id.x, id.y, id.z,
              writing ? "writes" : "reads", is_atomic(access) ? " atomically" : "");
}

const char* remedy(const Access& now, const Access& earlier) {
  if (is_atomic(now) && is_atomic(earlier)) return "atomics of different blocks need the scope \"gpu\"";
  if (is_bulk(earlier) && (earlier.stamp.kind == ASYNC_WRITE || block_number(now) == block_number(earlier)))
    return "wait until the bulk copy is complete, and then synchronize with the thread that waited";
  if (block_number(now) == block_number(earlier))
    return "give each thread its own elements, or put a barrier between them";
  return "give each block its own elements, use atomics for both, or signal with a release and wait with an acquire";
}

// The last list of some length that was found to lie before a clock, which the threads of a block mostly share.
struct {
  List list;
  Clock clock;
} vouched[16];

// The last access that signals were found to put before a thread, which will often meet it again.
struct {
  const Thread* thread;
  u32 cluster;
  Stamp stamp;
} last_proof;

// Takes the elements of one access from each history to the next.
class Judge {
 public:
  Judge(const Touch& touch, const tg_manner& manner)
      : touch_(touch), manner_(manner), now_{touch.stamp, current_cluster(), EventId(events.size()), current->agent} {}

  HistoryId after(HistoryId id, const u8* element, bool changes) {
    element_ = element;
    const History& old = histories[id];
    if (is_atomic(now_)) return after_atomic(id, changes);
    if (changes) {
      if (id) follow_everything(old);
      superseded += old.past != 0;
      return remember({push(now_, 0), 0, 0, 0, 0, 0, id});
    }
    List sources = old.sources;
    if (writes(now_.stamp.kind) && sources && !old.updates && !starts_before(sources)) {
      follow_everything(histories[old.past]);  // writes of one value need no order, but any of them may be the first
      sources = push(now_, sources);
    } else {
      follow_one(sources);
      follow_updates(old);
    }
    const List uses = joined(old.uses);
    if (sources == old.sources && uses == old.uses) return id;
    superseded += id != 0;
    return remember({sources, uses, old.updates, old.polls, old.witnesses, old.released, old.past});
  }

 private:
  // One that changes nothing cannot be told from a read, so nobody can rely on what it releases. Likewise one whose
  // result is dropped acquires only by luck, unless the block has learnt the flag's value before.
  [[gnu::noinline]] HistoryId after_atomic(HistoryId id, bool changes) {
    auto [sources, uses, updates, polls, witnesses, released, past] = histories[id];
    check_reach(updates);
    if (manner_.observes) current->block->last_observed = touch_.address;
    if (manner_.observes || (manner_.acquires && current->block->last_observed == touch_.address))
      acquire(released, !manner_.acquires);
    if (changes) {
      check_reach(polls);
      follow_all(sources);
      follow_all(uses);
      updates = joined(manner_.observes || starts_before(witnesses) ? 0 : updates);
      witnesses = 0;
      if (launch.program->observes || launch.cooperative)
        released = release(continues(events[released]) ? released : 0, !manner_.releases);
    } else {
      if (sources && !may_be_polled(entries[sources].access)) follow_one(sources);
      polls = joined(polls);
      if (manner_.observes && updates && !starts_before(witnesses)) witnesses = push(now_, witnesses);
    }
    const History& old = histories[id];
    if (updates == old.updates && polls == old.polls && witnesses == old.witnesses && released == old.released)
      return id;
    superseded += id != 0;
    return remember({sources, uses, updates, polls, witnesses, released, past});
  }

  // Whether those who see this atomic's value also see an earlier release on its flag.
  bool continues(const Event& release) const {
    return !manner_.replaces || (release.cluster == now_.cluster && release.agent == now_.issuer);
  }

  // An atomic of block scope is like a plain access to other blocks.
  void check_reach(List list) const {
    const Access& last = entries[list].access;
    if (list && (manner_.block_only || site_at(last.stamp.site).manner.block_only) &&
        block_number(last) != block_number(now_) && !is_before(last, *current))
      fail_against(last);
  }

  void follow_everything(const History& history) const {
    follow_all(history.sources);
    follow_all(history.uses);
    follow_updates(history);
    if (!may_be_polled(now_)) follow_all(history.polls);
  }

  void follow_updates(const History& history) const {
    if (!history.updates) return;
    if (!has_one_before(history.witnesses)) follow_all(history.updates);
    if (now_.cluster) doubt(now_.cluster - 1, entries[history.updates].access.stamp.site, now_);  // of those observed
  }

  void follow_one(List list) const {
    if (list && !has_one_before(list)) fail_against(entries[list].access);
  }

  [[gnu::always_inline]] void follow_all(List list) const {
    if (list && (entries[list].rest || !follows(entries[list].access))) follow_many(list);
  }

  [[gnu::noinline]] void follow_many(List list) const {
    constexpr u32 LONG = 16;
    auto& memo = vouched[list % std::size(vouched)];
    if (memo.list == list && memo.clock == current->others) return;
    u32 length = 0;
    const auto unordered = [&](const Access& access) { return ++length, !follows(access); };
    if (const Access* rival = find_in(list, unordered)) fail_against(*rival);
    if (length < LONG || !current->others) return;
    const Observer anyone{~0u, {}, current->others};
    if (!find_in(list, [&](const Access& access) { return !is_before(access, anyone); })) memo = {list, anyone.others};
  }

  bool follows(const Access& access) const {
    if (is_before_by_clock(access, *current)) return true;
    const bool proved = last_proof.thread == current && last_proof.cluster == access.cluster;
    return (proved && last_proof.stamp == access.stamp) || prove(access);
  }

  [[gnu::noinline]] bool prove(const Access& access) const {
    if (!is_before(access, *current)) return false;
    doubt(access.cluster, access.stamp.site, now_);
    last_proof = {current, access.cluster, access.stamp};
    return true;
  }

  bool has_one_before(List list) const {
    if (!entries[list].rest) return list && follows(entries[list].access);
    return find_in(list, [](const Access& access) { return is_before_by_clock(access, *current); }) ||
           find_in(list, [&](const Access& access) { return follows(access); });
  }

  static bool starts_before(List list) { return list && is_before_by_clock(entries[list].access, *current); }

  // An access stands in for those before it, and one that is lost for all others.
  List joined(List list) const {
    const Access& last = entries[list].access;
    if (list && (is_lost(last) || (last.stamp == now_.stamp && last.cluster == now_.cluster))) return list;
    while (list && is_plainly_before(entries[list].access, *current)) list = entries[list].rest;
    return push(now_, list);
  }

  [[noreturn, gnu::cold]] void fail_against(const Access& earlier) const {
    const char *name = global_name(now_), *other_name = global_name(earlier);
    const bool aliased = *name && *other_name && strcmp(name, other_name);
    fail(now_.stamp.site,
         text("race on %s: %s here, and %s%s at @%d@, with nothing to order the two",
              global_element(element_, touch_.element_bytes, *name ? name : other_name).c_str(), deed(now_).c_str(),
              deed(earlier).c_str(), aliased ? text(" as `%s`", other_name).c_str() : "", int(earlier.stamp.site)),
         remedy(now_, earlier));
  }

  const Touch& touch_;
  const tg_manner& manner_;
  const Access now_;
  const u8* element_;
};

// The last step from one history to another, which the next element will mostly take too. By whether it changes.
struct Step {
  const Thread* thread;
  Stamp stamp;
  HistoryId from, to;
} last_steps[2];

void forget_shortcuts() {
  for (Step& step : last_steps) step = {};
  last_proof = {};
  for (auto& memo : vouched) memo = {};
}

// A bit for each element that a write changes.
template <class Element>
u32 changes_of(const Touch& touch) {
  const auto *values = reinterpret_cast<const Element*>(touch.address),
             *others = reinterpret_cast<const Element*>(touch.other_value);
  u32 changes = 0;
  for (u32 index = 0; index < touch.bytes / sizeof(Element); ++index)
    changes |= (values[index] != others[index]) << index;
  return changes;
}

// Checks an access of up to 16 bytes, and adds it to the history of each of its elements.
void note_global(const Touch& touch, const tg_manner& manner = {}) {
  if (is_worth_collecting()) collect_histories(), forget_shortcuts();
  if (touch.stamp.kind == ATOMIC_READ || touch.stamp.kind == ATOMIC_WRITE) last_steps[0] = last_steps[1] = {};
  static constexpr u32 (*COMPARISONS[])(const Touch&) = {changes_of<u8>, changes_of<u16>, changes_of<u32>,
                                                         changes_of<u64>};
  const u64 address = u64(touch.address);
  const u32 shift = __builtin_ctzll(touch.element_bytes | touch.bytes | address | 8);
  const u32 changes = touch.other_value ? COMPARISONS[shift](touch) : 0;
  current->block->cluster->has_touched = true;
  Judge judge(touch, manner);
  for (u32 at = 0; at < touch.bytes;) {
    Page& page = page_at(address + at, shift);
    if (changes && may_be_tried()) keep_original(page, address + at, touch);
    const u32 offset = (address + at) % PAGE, end = std::min<u32>(touch.bytes, at + PAGE - offset),
              width = 1 << page.shift;
    for (HistoryId* cell = &page.cells[offset >> page.shift]; at < end;) {
      const HistoryId from = *cell;
      const u32 changing = changes >> (at >> shift) & 1;
      Step& step = last_steps[changing];
      if (step.from != from || step.thread != current || !(step.stamp == touch.stamp))
        step = {current, touch.stamp, from, judge.after(from, touch.address + at, changing)};
      const HistoryId to = step.to;
      do *cell++ = to, at += width;
      while (at < end && *cell == from && (changes >> (at >> shift) & 1) == changing);
    }
  }
}

void enter_cluster(const Cluster& cluster) {
  if (cluster.number >= parties.size()) parties.resize(cluster.number + 1);
  forget_shortcuts();  // its threads may lie where those of an earlier cluster did
}

void forget_global_accesses() {
  forget_signals();
  forget_histories();
  forget_shortcuts();
}

}  // namespace
