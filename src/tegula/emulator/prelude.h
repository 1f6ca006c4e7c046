// What CUDA gives a kernel, for the host's compiler. An intrinsic that is not here becomes a plain call of its model.

//: TG_FN
#define TG_FN static inline

//: __global__ __launch_bounds__ __cluster_dims__ __grid_constant__
#define __global__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __grid_constant__

//: threadIdx blockIdx blockDim gridDim
#define threadIdx tg_now.thread
#define blockIdx tg_now.block
#define blockDim tg_now.threads
#define gridDim tg_now.blocks

//: tg_shared
#define tg_shared tg_now.shared

//: TG_AT
#define TG_AT(type, array, index, site) (*(type*)tg_access(array, index, site))

//: tg_shuffle_${mode}
//| mode = idx | xor | up | down
template <class T> TG_FN T tg_shuffle_${mode}(u32 lanes, T value, int lane, int width) {
  tg_model_shuffle("${mode}", lanes, &value, sizeof value, lane, width);
  return value;
}

//: tg_match_any
template <class T> TG_FN u32 tg_match_any(u32 lanes, T value) {
  return tg_model_match_any(lanes, &value, sizeof value);
}
