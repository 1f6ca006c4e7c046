// The pool of threads that runs the blocks of a grid. It is built once, and serves every kernel.
//
// Blocks are claimed in ascending order, so a block may wait for an earlier one. The caller works too, and never
// waits for a thread that has not yet joined in. In a long launch it lets Python handle its signals, such as Ctrl-C.

#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
  WORTH_SHARING = 1 << 19,  // element operations, which take about as long as waking a thread
  WORTH_A_CLAIM = 1 << 16,
  WORTH_A_CHECK = 1 << 22,
  MOST_UNCHECKED_BLOCKS = 64,
  SPIN_NANOSECONDS = 50000,
  SIGNAL_NANOSECONDS = 50000000,  // taking the interpreter's lock may mean waiting 5 ms for another thread
  STACK_BYTES = 8 << 20,
  PAGE_BYTES = 4096,
};

// Starts as kernel.h's tg_Fault does.
typedef struct Fault {
  const char* message;
  const char* file;
  int line;
  bool (*must_stop)(struct Fault*);
  int block[3];
} Fault;

// PyEval_SaveThread, PyEval_RestoreThread and PyErr_CheckSignals.
static struct Python {
  void* (*release)(void);
  void (*acquire)(void* thread);
  int (*handle_signals)(void);
} python;

// What kernel.h calls tg_Kernel.
typedef struct {
  void (*run)(const void* arguments, char* tiles, Fault* fault, int x, int y, int z);
  int64_t tile_bytes;
  int64_t work;  // of one block, roughly; zero if the blocks must run one after another
} Kernel;

typedef struct {
  const Kernel* kernel;
  const void* arguments;
  int64_t width, height, blocks;
  int threads;
  atomic_bool failed;
  _Alignas(64) _Atomic int64_t next;
  Fault fault;
  fenv_t floats;  // how the caller rounds and treats subnormals, which its helpers follow
} Job;

// One thread's share in a job.
typedef struct {
  Fault fault;
  Job* job;
  void* python_thread;  // of the caller
  int64_t next_signals;
} Runner;

static struct {
  pthread_mutex_t lock;
  pthread_cond_t posted, drained;
  Job* job;           // open to helpers
  bool taken;         // by a launch, until its helpers have left
  int workers, seats;
  atomic_int helpers;
  atomic_uint round;
} pool;

static pthread_key_t arena_key;
static _Thread_local int64_t arena_bytes;

// This thread's memory for tiles, which grows to the largest need so far and is freed when the thread ends.
// Large tensors start near the start of a page, and a load waits for a recent store to the same place in any page,
// so the tiles start in the middle of one.
static char* arena(int64_t bytes) {
  void* memory = pthread_getspecific(arena_key);
  if (!memory || bytes > arena_bytes) {
    free(memory);
    arena_bytes = bytes;
    if (posix_memalign(&memory, PAGE_BYTES, bytes + PAGE_BYTES)) memory = NULL;
    pthread_setspecific(arena_key, memory);
  }
  return memory ? (char*)memory + PAGE_BYTES / 2 : NULL;
}

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * (int64_t)1000000000 + time.tv_nsec;
}

static bool is_main_thread(void) {
#ifdef __linux__
  return syscall(SYS_gettid) == getpid();
#else
  return pthread_main_np();
#endif
}

// An exception stays with the thread, and is raised when the launch returns. A handler may launch kernels itself.
static void handle_signals(Runner* runner) {
  void* tiles = pthread_getspecific(arena_key);
  const int64_t bytes = arena_bytes;
  pthread_setspecific(arena_key, NULL);
  python.acquire(runner->python_thread);
  if (python.handle_signals()) runner->job->failed = true;
  python.release();
  free(pthread_getspecific(arena_key));
  pthread_setspecific(arena_key, tiles);
  arena_bytes = bytes;
}

static bool must_stop(Fault* fault) {
  Runner* runner = (Runner*)fault;
  if (runner->python_thread && !runner->job->failed && now() >= runner->next_signals) {
    if (runner->next_signals && is_main_thread()) handle_signals(runner);
    runner->next_signals = now() + SIGNAL_NANOSECONDS;
  }
  return runner->job->failed;
}

static void run_blocks(Runner* runner, char* tiles) {
  Job* job = runner->job;
  Fault* fault = &runner->fault;
  const int64_t least = WORTH_A_CLAIM / (job->kernel->work + 1) + 1;
  const int64_t cost = job->kernel->work + WORTH_A_CHECK / MOST_UNCHECKED_BLOCKS;
  for (int64_t spent = 0;;) {
    // Claims shrink towards the end, so that the threads finish together.
    const int64_t share = (job->blocks - job->next) / (4 * job->threads), count = share > least ? share : least;
    const int64_t first = atomic_fetch_add(&job->next, count);
    if (first >= job->blocks) return;
    int x = first % job->width, y = first / job->width % job->height, z = first / job->width / job->height;
    for (int64_t block = first; block < first + count && block < job->blocks; ++block) {
      if (atomic_load_explicit(&job->failed, memory_order_relaxed)) return;
      job->kernel->run(job->arguments, tiles, fault, x, y, z);
      if (fault->message) {
        fault->block[0] = x, fault->block[1] = y, fault->block[2] = z;
        if (!atomic_exchange(&job->failed, true)) job->fault = *fault;
        return;
      }
      if ((spent += cost) > WORTH_A_CHECK) spent = 0, must_stop(fault);
      if (++x == job->width) x = 0, ++y;
      if (y == job->height) y = 0, ++z;
    }
  }
}

// Launches come in runs, so a short spin usually saves going to sleep and being woken.
#define SPIN_WHILE(condition) for (const int64_t end = now() + SPIN_NANOSECONDS; (condition) && now() < end;)

static void* work(void* unused) {
  for (unsigned seen = 0;;) {
    SPIN_WHILE(pool.round == seen) {}
    pthread_mutex_lock(&pool.lock);
    while (pool.round == seen) pthread_cond_wait(&pool.posted, &pool.lock);
    seen = pool.round;
    Job* job = pool.seats > 0 ? pool.job : NULL;
    if (job) --pool.seats, ++pool.helpers;
    pthread_mutex_unlock(&pool.lock);
    if (!job) continue;
    fesetenv(&job->floats);
    char* tiles = arena(job->kernel->tile_bytes);
    if (tiles) run_blocks(&(Runner){{.must_stop = must_stop}, job}, tiles);
    pthread_mutex_lock(&pool.lock);
    if (--pool.helpers == 0) pthread_cond_signal(&pool.drained);
    pthread_mutex_unlock(&pool.lock);
  }
  return unused;
}

// Workers take no signals, which are the interpreter's. If one cannot start, the others do its share.
static void hire(int workers) {
  sigset_t all, before;
  pthread_attr_t attributes;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  for (pthread_t thread; pool.workers < workers && !pthread_create(&thread, &attributes, work, NULL);) ++pool.workers;
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// Offer a job to the workers, unless another launch has them.
static bool open_job(Job* job) {
  fegetenv(&job->floats);
  pthread_mutex_lock(&pool.lock);
  const bool available = !pool.taken;
  if (available) {
    if (pool.workers < job->threads - 1) hire(job->threads - 1);
    pool.taken = true, pool.job = job, pool.seats = job->threads - 1;
    ++pool.round;
  }
  pthread_mutex_unlock(&pool.lock);
  if (available) pthread_cond_broadcast(&pool.posted);
  return available;
}

static void close_job(Runner* runner) {
  SPIN_WHILE(pool.helpers) {}
  pthread_mutex_lock(&pool.lock);
  pool.job = NULL;
  while (pool.helpers) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += SIGNAL_NANOSECONDS;
    until.tv_sec += until.tv_nsec / 1000000000, until.tv_nsec %= 1000000000;
    if (!pthread_cond_timedwait(&pool.drained, &pool.lock, &until)) continue;
    pthread_mutex_unlock(&pool.lock);
    must_stop(&runner->fault);
    pthread_mutex_lock(&pool.lock);
  }
  pool.taken = false;
  pthread_mutex_unlock(&pool.lock);
}

// The child of a fork has none of the workers, so it starts again like a new process.
static void reset(void) {
  pthread_mutex_init(&pool.lock, NULL);
  pthread_cond_init(&pool.posted, NULL);
  pthread_cond_init(&pool.drained, NULL);
  pool.job = NULL, pool.taken = false;
  pool.workers = pool.seats = pool.helpers = 0;
}

__attribute__((constructor)) static void start(void) {
  reset();
  pthread_key_create(&arena_key, free);
  pthread_atfork(NULL, NULL, reset);
}

void tegula_attach(const struct Python* functions) { python = *functions; }

// Called with the interpreter's lock held. Gives null, or a fault that stays valid until this thread's next launch.
const Fault* tegula_launch(const Kernel* kernel, const void* arguments, int x, int y, int z, int threads) {
  static _Thread_local Fault fault;
  Job job = {kernel, arguments, x, y, (int64_t)x * y * z};
  job.threads = job.blocks < threads ? job.blocks : threads;
  if (job.blocks <= 0) return NULL;
  char* tiles = arena(kernel->tile_bytes);
  if (tiles) {
    Runner runner = {{.must_stop = must_stop}, &job, python.release()};
    const bool shared = job.threads > 1 && (double)job.blocks * kernel->work >= WORTH_SHARING && open_job(&job);
    run_blocks(&runner, tiles);
    if (shared) close_job(&runner);
    python.acquire(runner.python_thread);
    if (!job.failed) return NULL;
  }
  fault = job.fault;
  return &fault;
}
