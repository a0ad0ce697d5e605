// CUDA's driver_types.h includes this file, which comes with nvcc and not with torch.
#define __device_builtin__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __attribute__((aligned(n)))
#define __host__
#define __device__
#define CUDARTAPI
#define __cudart_builtin__
