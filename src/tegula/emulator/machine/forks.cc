// A fork while another thread is in a launch. The launch pauses where its state is whole, and the child drops that.

#include <pthread.h>
#include <unistd.h>

#include <atomic>

#include "machine.h"

namespace {

constexpr int PAUSE_MICROSECONDS = 100;
constexpr int MOST_PAUSES = 20000;  // a loop in the user's C++ never pauses, but leaves the machine's state alone

std::atomic<bool> at_work;
std::atomic<int> forks;

void begin_work() {
  for (at_work = true; forks; at_work = true) {
    at_work = false;
    while (forks) usleep(PAUSE_MICROSECONDS);
  }
}

void end_work() { at_work = false; }

void before_fork() {
  ++forks;
  for (int pauses = 0; at_work && pauses < MOST_PAUSES; ++pauses) {
    tg_attention = true;
    usleep(PAUSE_MICROSECONDS);
  }
}

void in_child() {
  forks = 0;
  at_work = interrupted = on_trial = false;
  end_run();
}

[[maybe_unused]] const int registered = pthread_atfork(before_fork, [] { --forks; }, in_child);

}  // namespace
