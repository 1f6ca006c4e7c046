// A growing array for the many small records of a strict launch.
#pragma once

#include <cstdlib>

#include "machine.h"

namespace {

// Items by number, of which the first is all zeros. Unlike a vector, it grows without copying them.
template <class T>
class Pool {
 public:
  Pool() { add() = {}; }

  T& operator[](u32 index) const { return items_.get()[index]; }
  size_t size() const { return size_; }

  T& add() {
    if (size_ == capacity_) grow();
    return items_.get()[size_++];
  }

 private:
  [[gnu::noinline]] void grow() {
    capacity_ = capacity_ ? 2 * capacity_ : 1024;
    void* larger = capacity_ ? realloc(items_.get(), capacity_ * sizeof(T)) : nullptr;  // it may have overflowed
    if (!larger) fail(-1, "the emulator ran out of memory for its checks", "use smaller tensors, or leave --strict out");
    items_.release();
    items_.reset(static_cast<T*>(larger));
  }

  std::unique_ptr<T, void (*)(void*)> items_{nullptr, free};
  u32 size_ = 0, capacity_ = 0;
};

}  // namespace
