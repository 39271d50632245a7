// A small kernel library, from which `cargo xtask fuzz` builds the first inputs.
#include "../include/dlkern.h"

int status;

int launch_add(const float *a, const float *b, float *out, int n, dlkern_stream stream) {
    return status;
}

DLKERN_MANIFEST("cpu", "seed", DLKERN_KERNEL(launch_add) DLKERN_CUSTOM_KERNEL(f, "(u8, f64) -> void"));
