// Fibers. On x86-64 the switch is written by hand, since `swapcontext` makes a system call.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <new>
#include <vector>

#if defined(__x86_64__) && defined(__ELF__) && !defined(TG_PORTABLE_FIBERS)

extern "C" __attribute__((visibility("hidden"))) void tg_switch(void** save, void* resume);
asm(R"(
  .pushsection .text
  .hidden tg_switch
  .globl tg_switch
tg_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

struct Context {
  void* top;

  void prepare(char* stack, size_t bytes, void (*entry)()) {
    void** frame = reinterpret_cast<void**>(stack + bytes) - 8;  // six registers, the entry, and its return address
    frame[6] = reinterpret_cast<void*>(entry);
    frame[7] = nullptr;
    top = frame;
  }
  void switch_to(Context& other) { tg_switch(&top, other.top); }
};

#else

#include <ucontext.h>

struct Context {
  ucontext_t state;

  void prepare(char* stack, size_t bytes, void (*entry)()) {
    getcontext(&state);
    state.uc_stack.ss_sp = stack;
    state.uc_stack.ss_size = bytes;
    makecontext(&state, entry, 0);
  }
  void switch_to(Context& other) { swapcontext(&state, &other.state); }
};

#endif

struct Fiber {
  Context context;
  char* stack = nullptr;
};

// Stacks are kept from launch to launch. Only the pages that a thread touches take memory.
class Stacks {
 public:
  // Starts a launch, with every stack free.
  void reset(size_t bytes) {
    if (bytes > bytes_ || all_.size() > MOST_KEPT) {
      for (char* stack : all_) munmap(stack, bytes_);
      all_.clear();
      bytes_ = (bytes + 65535) & ~size_t{65535};
    }
    free_ = all_;
  }

  void start(Fiber& fiber, unsigned number, void (*entry)()) {
    if (free_.empty()) {
      void* stack = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
      if (stack == MAP_FAILED) throw std::bad_alloc();
      all_.push_back(static_cast<char*>(stack));
      free_.push_back(all_.back());
    }
    fiber.stack = free_.back();
    free_.pop_back();
    fiber.context.prepare(fiber.stack, bytes_ - number % 64 * 64, entry);  // staggered, or they share cache sets
  }

  void finish(Fiber& fiber) { free_.push_back(fiber.stack); }

 private:
  static constexpr size_t MOST_KEPT = 8192;
  size_t bytes_ = 0;
  std::vector<char*> all_, free_;
};
