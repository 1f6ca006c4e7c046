// A growing array for the many small records of a strict launch.
#pragma once

#include "machine.h"

namespace {

// Items by number, of which the first is all zeros. Unlike a vector, it grows without copying them.
template <class T>
class Pool {
 public:
  Pool() { add() = {}; }

  T& operator[](u32 index) const { return slabs_[index / SLAB][index % SLAB]; }
  size_t size() const { return size_; }

  T& add() {
    if (size_ % SLAB == 0) grow();
    return (*this)[size_++];
  }

 private:
  static constexpr u32 SLAB = 1 << 11;

  [[gnu::noinline]] void grow() {
    T* slab = size_ + SLAB ? new (std::nothrow) T[SLAB] : nullptr;
    if (!slab) fail(-1, "the emulator ran out of memory for its checks", "use smaller tensors, or leave --strict out");
    slabs_.emplace_back(slab);
  }

  std::vector<std::unique_ptr<T[]>> slabs_;
  u32 size_ = 0;
};

}  // namespace
