// A model of the warp-wide instructions in `kernels/mma.h`, from the PTX manual's sections on the
// fragments of mma.m16n8k16, on ldmatrix and on cp.async. A lane's group is lane / 4, and its place
// in the group lane % 4.
//
// The manual leaves the order and rounding of a product's sum open. Here it is rounded once.

#include <vector>

template <bool BRAIN> static float element(unsigned word, int i) {
    unsigned short bits = word >> i % 2 * 16;
    return BRAIN ? __uint_as_float(unsigned(bits) << 16) : from_f16(bits);
}

template <bool BRAIN> __attribute__((noinline)) static void mma_floats(float *sums, const unsigned *a, unsigned b_low, unsigned b_high) {
    struct Elements { float a[8], b[4]; } mine;
    for (int i = 0; i < 8; i++) mine.a[i] = element<BRAIN>(a[i / 2], i);
    for (int i = 0; i < 4; i++) mine.b[i] = element<BRAIN>(i < 2 ? b_low : b_high, i);
    const Elements *lanes = host::exchange(mine);
    for (int i = 0; i < 4; i++) {
        int row = host::lane() / 4 + i / 2 * 8, column = host::lane() % 4 * 2 + i % 2;
        double sum = sums[i];
#pragma GCC unroll 16
        for (int k = 0; k < 16; k++) {
            int place = k % 8 / 2;
            sum += double(lanes[row % 8 * 4 + place].a[k / 8 * 4 + row / 8 * 2 + k % 2]) * lanes[column * 4 + place].b[k / 8 * 2 + k % 2];
        }
        sums[i] = sum;
    }
}

__attribute__((noinline)) static void mma_bytes(int *products, unsigned a_top, unsigned a_bottom, unsigned b) {
    struct Words { unsigned a[2], b; };
    const Words *lanes = host::exchange(Words{{a_top, a_bottom}, b});
    for (int i = 0; i < 4; i++) {
        int row = host::lane() / 4 + i / 2 * 8, column = host::lane() % 4 * 2 + i % 2;
        products[i] = 0;
        for (int place = 0; place < 4; place++) {
            products[i] = __dp4a(lanes[row % 8 * 4 + place].a[row / 8], lanes[column * 4 + place].b, products[i]);
        }
    }
}

// Lanes 8 * i to 8 * i + 7 name the rows of matrix i.
template <bool TRANSPOSED> __attribute__((noinline)) static void load_matrices(unsigned *words, const uint4 *row) {
    struct Values { unsigned short v[8]; } mine;
    if ((uintptr_t)row % 16) host::fail(host::MISALIGNED_ADDRESS, "a misaligned ldmatrix");
    memcpy(&mine, row, 16);
    const Values *rows = host::exchange(mine);
    int group = host::lane() / 4, first = host::lane() % 4 * 2;
    for (int i = 0; i < 4; i++) {
        auto at = [&](int n) -> unsigned { return TRANSPOSED ? rows[8 * i + n].v[group] : rows[8 * i + group].v[n]; };
        words[i] = at(first) | at(first + 1) << 16;
    }
}

// A copy spoils its destination at once and lands only when it is awaited, so that a missing wait
// and a tile that is refilled too early both give NaN.
struct Copy { uint4 *to, value; int age; };
static std::vector<Copy> copies[host::MAX_THREADS];

static void copy_async(uint4 *to, unsigned char *from) {
    copies[host::fiber - host::fibers].push_back({to, AT(uint4, from), 0});
    memset(to, 0xff, 16);
}

static void commit_copies() {
    for (Copy &copy : copies[host::fiber - host::fibers]) copy.age++;
}

template <int PENDING> static void await_copies() {
    auto &mine = copies[host::fiber - host::fibers];
    auto copy = mine.begin();
    for (; copy != mine.end() && copy->age > PENDING; copy++) *copy->to = copy->value;
    mine.erase(mine.begin(), copy);
}

static inline unsigned short to_bf16(float value);

template <bool BRAIN> static unsigned narrow_pair(float low, float high) {
    return BRAIN ? to_bf16(low) | unsigned(to_bf16(high)) << 16 : to_f16(low) | unsigned(to_f16(high)) << 16;
}

static float quick_exp(float x) { return expf(x); }
