// What a kernel and the emulator know of each other. Every kernel's source starts with this text.

struct tg_dim3 {
  unsigned x, y, z;
};

// The thread that is running.
struct tg_state {
  tg_dim3 thread, block, threads, blocks;
  unsigned char* shared;
  int site;  // of the intrinsic that it is calling
};

enum tg_scope { TG_GLOBAL, TG_SHARED, TG_LOCAL };
enum tg_use { TG_POINTS, TG_READS, TG_WRITES, TG_ATOMIC_READS, TG_ATOMIC_WRITES, TG_ATOMIC_UPDATES };

struct tg_buffer {
  const char* name;
  tg_scope scope;
  int position;  // shared: its offset; global: the argument that says which tensor it lies in, or -1
  int bytes;     // unless it is global
  bool special;  // shared: code that is not checked may write it; local: warpgroup products use it
};

// What an access does besides reading or writing. All but the last are for atomic and volatile ones.
struct tg_manner {
  bool observes;    // the program uses the value that it finds
  bool acquires;    // it sees what was released through that value
  bool releases;    // what the thread did before is visible to whoever sees this
  bool replaces;    // it is a store, which passes on nothing that others released there
  bool block_only;  // its scope is the block
  bool uncached;    // it is a plain store that goes past the block's cache
};

// A place in the kernel's text where it accesses a buffer or calls an intrinsic.
struct tg_site {
  int buffer;  // or -1
  int element_bytes;
  tg_use use;
  bool polls;  // the thread may be waiting for another to change the value
  tg_manner manner;
};

struct tg_program {
  void (*entry)(const unsigned long long* arguments);
  const tg_buffer* buffers;
  const tg_site* sites;
  const int* written;  // for each global buffer or tensor map that it may write, the `position`
  int buffer_count, written_count;
  int granule;  // the least bytes that one access to shared memory covers
  int local_bytes;
  int registers;    // that each thread starts with, if the kernel hands them over between warps
  bool observes;    // whether any atomic or volatile access to global memory does
  bool repeatable;  // whether all that it does is to change memory, by accesses that are checked
  bool checked;
};

// A pointer that is handed to an intrinsic.
struct tg_place {
  const void* array;
  long long index;
  int site;
};

struct tg_tensor_map {
  const void* description;
};

extern "C" {
extern tg_state tg_now;

// Set for Ctrl-C and for a fork. A loop that may be long tests it at each trip, and calls `tg_attend`.
extern volatile int tg_attention;
void tg_attend();

// Checks an access and gives its address. Unless it is local, a write or an update is followed by `tg_written`.
void* tg_access(const void* array, long long index, int site);
void tg_written();
// For an atomic in the user's C++, which is followed by `tg_written` too.
void tg_about_to_update(const void* address, int bytes);
void tg_assert_failed(const char* message, const char* file, int line);

void tg_model_sync_threads();
int tg_model_sync_threads_and(bool holds);
int tg_model_sync_threads_or(bool holds);
int tg_model_sync_threads_count(bool holds);
void tg_model_barrier_sync(unsigned id, unsigned count);
void tg_model_barrier_arrive(unsigned id, unsigned count);
void tg_model_cluster_sync();
void tg_model_cluster_arrive();
void tg_model_cluster_wait();
int tg_model_cluster_rank();
void tg_model_grid_sync();
void tg_model_grid_dependency_wait();
void tg_model_grid_dependency_launch();
void tg_model_prefetch(unsigned long long address);
void tg_model_memory_fence(const char* reach);
long long tg_model_clock();
unsigned long long tg_model_global_timer();
void tg_model_nanosleep(unsigned nanoseconds);
void tg_model_set_max_registers(int count, bool increase);

void tg_model_sync_warp(unsigned lanes);
void tg_model_shuffle(const char* mode, unsigned lanes, void* value, int bytes, int lane, int width);
bool tg_model_vote(const char* mode, unsigned lanes, bool holds);
unsigned tg_model_ballot(unsigned lanes, bool holds);
unsigned tg_model_match_any(unsigned lanes, const void* value, int bytes);
unsigned tg_model_reduce_lanes(const char* op, const char* type, unsigned lanes, unsigned value);
unsigned tg_model_active_mask();
bool tg_model_elect();
int tg_model_dp4a(int a, int b, int c);
unsigned tg_model_byte_permute(unsigned a, unsigned b, unsigned selector);
unsigned tg_model_widen_e4m3(unsigned pair);
unsigned tg_model_and_xor(unsigned a, unsigned b, unsigned c);

void tg_model_move(int bytes, tg_place to, tg_place from);
void tg_model_load_global(int bytes, bool polls, tg_place to, tg_place from);
void tg_model_store_global(int bytes, bool signals, tg_place to, tg_place from);
void tg_model_zero(int bytes, tg_place to);
void tg_model_convert_pair(const char* type, tg_place to, float low, float high);
void tg_model_reduce_add(const char* type, int count, tg_place to, tg_place from);
void tg_model_cp_async(int bytes, tg_place to, tg_place from, bool valid);
void tg_model_cp_async_commit();
void tg_model_cp_async_wait(int pending);
void tg_model_cp_async_arrive(bool noinc, tg_place barrier);

void tg_model_mbarrier_init(tg_place barrier, unsigned count);
void tg_model_fence_barrier_init();
void tg_model_mbarrier_arrive(tg_place barrier);
void tg_model_mbarrier_arrive_remote(tg_place barrier, unsigned block);
void tg_model_mbarrier_expect(tg_place barrier, unsigned bytes);
void tg_model_mbarrier_arrive_expect(tg_place barrier, unsigned bytes);
void tg_model_mbarrier_wait(tg_place barrier, unsigned parity);
void tg_model_fence_proxy_async();
void tg_model_fence_proxy_async_global();

#define TG_COORDINATES int c0, int c1 = 0, int c2 = 0, int c3 = 0, int c4 = 0
void tg_model_tma_load(int rank, tg_place to, const tg_tensor_map* map, tg_place barrier, TG_COORDINATES);
void tg_model_tma_load_multicast(int rank, tg_place to, const tg_tensor_map* map, tg_place barrier,
                                 unsigned short blocks, TG_COORDINATES);
void tg_model_tma_store(int rank, const tg_tensor_map* map, tg_place from, TG_COORDINATES);
void tg_model_tma_add(int rank, const tg_tensor_map* map, tg_place from, TG_COORDINATES);
void tg_model_tma_store_commit();
void tg_model_tma_store_wait(int pending, bool read_only);
void tg_model_tma_prefetch(const tg_tensor_map* map);

float tg_model_to_tf32(float value);
void tg_model_ldmatrix(int count, bool transposed, tg_place to, tg_place row);
void tg_model_stmatrix(int count, bool transposed, tg_place row, tg_place from);
void tg_model_mma(int words, const char* c_type, const char* a_type, const char* b_type, bool saturates, tg_place c,
                  tg_place a, tg_place b);
unsigned long long tg_model_wgmma_descriptor(unsigned leading, unsigned stride, int swizzle, tg_place start);
void tg_model_wgmma_fence();
void tg_model_wgmma_commit();
void tg_model_wgmma_wait(int pending);
void tg_model_wgmma_ss(int columns, const char* d_type, const char* a_type, const char* b_type, bool transposed_a,
                       bool transposed_b, tg_place d, unsigned long long a, unsigned long long b, bool accumulate);
void tg_model_wgmma_rs(int columns, const char* d_type, const char* a_type, const char* b_type, bool transposed_b,
                       tg_place d, tg_place a, unsigned long long b, bool accumulate);
void tg_model_pin(int count, tg_place registers);
}
