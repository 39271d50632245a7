#include <stdint.h>

#ifdef __cplusplus
#define DLKERN_EXPORT extern "C" __attribute__((visibility("default")))
#else
#define DLKERN_EXPORT extern __attribute__((visibility("default")))
#endif

// A cudaStream_t on a CUDA device; null on the CPU.
typedef struct CUstream_st *dlkern_stream;
typedef uint16_t dlkern_f16;
typedef uint16_t dlkern_bf16;

// Defines the library's manifest. Use it once, with a DLKERN_KERNEL for each kernel:
//
//     DLKERN_MANIFEST("cpu", "my-kernels 1.0",
//                     DLKERN_KERNEL(launch_add)
//                     DLKERN_KERNEL(launch_softmax));
#define DLKERN_MANIFEST(device, build, kernels) \
    DLKERN_EXPORT const char dlkern_manifest[]; \
    const char dlkern_manifest[] =              \
        "dlkern " DLKERN_ABI_VERSION "\ndevice " device "\nbuild " build "\n" kernels

// A kernel that a generated header declares.
#define DLKERN_KERNEL(name) DLKERN_KERNEL_##name

// Any other kernel, with a signature such as "(*const f32, *mut f32, i32, stream) -> i32".
#define DLKERN_CUSTOM_KERNEL(name, signature) "kernel " #name signature "\n"
