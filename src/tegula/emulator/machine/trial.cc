// Finding out whether an order that atomics gave was only luck.
//
// A block that takes a lock after another comes after all that the other did before, though nothing made it the second.
// So once a launch has relied on such an order, the few clusters concerned run again, alone and the other way round,
// from the memory that the launch started with.

#include <set>

#include "machine.h"

namespace {

constexpr size_t MOST_TRIED = 8;

std::set<std::pair<u32, u32>> doubted_sites;
std::vector<u32> doubted_clusters;  // in the order in which they ran
bool on_trial;

// One pair of clusters speaks for all that meet at the same two sites.
void doubt(u32 earlier_cluster, u32 earlier_site, const Access& now) {
  static std::pair<u32, u32> last;
  const std::pair<u32, u32> sites{earlier_site, u32(now.stamp.site)};
  if (on_trial || earlier_cluster == now.cluster || (sites == last && !doubted_sites.empty())) return;
  if (!doubted_sites.insert(last = sites).second) return;
  for (const u32 cluster : {earlier_cluster, now.cluster})
    if (doubted_clusters.size() < MOST_TRIED && !std::count(doubted_clusters.begin(), doubted_clusters.end(), cluster))
      doubted_clusters.push_back(cluster);
}

// A kernel that prints or calls the user's C++ may do what cannot be undone. A barrier of the grid needs every block.
bool may_be_tried() { return launch.program->observes && launch.program->repeatable && !launch.cooperative; }

void keep_original(Page& page, u64 address, const Touch& write) {
  if (page.original) return;
  page.original.reset(new u8[PAGE]);
  memcpy(page.original.get(), reinterpret_cast<const u8*>(address - address % PAGE), PAGE);
  if (write.is_made) memcpy(&page.original[address % PAGE], write.other_value, write.bytes);
}

// Undoes what a run has written, or does it again. The other bytes of a page may be anyone's.
void swap_originals(const Pages& written) {
  for (const auto& [number, page] : written) {
    u8 *const memory = reinterpret_cast<u8*>(number * PAGE), *const original = page.original.get();
    for (u32 at = 0; original && at < PAGE; ++at)
      if (page.cells[at >> page.shift] && memory[at] != original[at]) std::swap(memory[at], original[at]);
  }
}

}  // namespace
