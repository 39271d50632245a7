// Reductions over a team: `team` adjacent threads, a power of two up to the whole block.
// Every member gets the same bits, whatever the schedule.

#define TEAM_SCRATCH BLOCK

// The greater of two, where NaN is greatest.
INLINE float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }

INLINE float combine(float a, float b, int is_max) { return is_max ? max_or_nan(a, b) : a + b; }

// Combines the values of `count` threads that lie `apart` threads from each other.
INLINE float combine_in_scratch(float value, int count, int apart, int is_max, Shared scratch) {
    scratch[THREAD] = value;
    BARRIER();
    int first = THREAD & -(count * apart);
    value = scratch[first];
    for (int i = 1; i < count; i++) value = combine(value, scratch[first + i * apart], is_max);
    BARRIER();
    return value;
}

INLINE float team_combine(float value, int team, int is_max, Shared scratch) {
#ifdef OPENCL
    // OpenCL 1.2 has no sub-groups. Two rounds of at most 16 need fewer barriers than a tree.
    value = combine_in_scratch(value, min(team, 16), 1, is_max, scratch);
    return combine_in_scratch(value, max(team / 16, 1), min(team, 16), is_max, scratch);
#else
    UNROLL for (int apart = 1; apart < 32; apart *= 2) {
        if (apart < team) value = combine(value, __shfl_xor_sync(~0u, value, apart), is_max);
    }
    return team > 32 ? combine_in_scratch(value, team / 32, 32, is_max, scratch) : value;
#endif
}

INLINE float team_sum(float value, int team, Shared scratch) { return team_combine(value, team, 0, scratch); }
INLINE float team_max(float value, int team, Shared scratch) { return team_combine(value, team, 1, scratch); }
