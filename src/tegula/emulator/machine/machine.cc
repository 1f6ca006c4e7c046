// The emulator is built as one translation unit, each part after those that it uses.

#include "faults.cc"
#include "shadow.cc"
#include "numbers.cc"
#include "memory.cc"
#include "warps.cc"
#include "barriers.cc"
#include "mbarriers.cc"
#include "tma.cc"
#include "mma.cc"
#include "wgmma.cc"
#include "scheduler.cc"
