// A product of many tokens. One thread has the copy engine keep a ring of stages full, and the other warps
// sum them, in the order of `sums.py` and so to the same bits.
//
// `product.py` defines TOKENS and OUTPUTS (a tile), STAGES, GATED, GATE, NARROW and ADD_PRODUCT.

constexpr int SLICE = 64, LINE_BYTES = 2 * SLICE, SUMMING_WARPS = TOKENS / 16;
// A gated tile has its lines of the gate, and then those of the values that it gates.
constexpr int COLUMNS = GATED ? OUTPUTS / 2 : OUTPUTS;
constexpr u32 STAGE_BYTES = (TOKENS + OUTPUTS) * LINE_BYTES;

struct alignas(64) TensorMap { u64 opaque[16]; };

// A place in the ring. Each stage has a barrier for being full and one for being free.
struct Stage {
    u32 index = 0, lap = 0;
    __device__ u32 x() const { return __cvta_generic_to_shared(ring) + index * STAGE_BYTES; }
    __device__ u32 weights() const { return x() + TOKENS * LINE_BYTES; }
    __device__ u32 full() const { return __cvta_generic_to_shared(ring) + STAGES * STAGE_BYTES + 16 * index; }
    __device__ u32 free() const { return full() + 8; }
    __device__ void advance() { if (++index == STAGES) index = 0, lap ^= 1; }
};

struct Tile { int token, column, part; };

struct Sizes {
    int count, width, parts, slices;
    __device__ int across() const { return (count + TOKENS - 1) / TOKENS; }
    __device__ int down() const { return (width + COLUMNS - 1) / COLUMNS; }
    __device__ int tiles() const { return across() * down() * parts; }
    // Neighbouring programs share their weights, which then come from memory once.
    __device__ Tile tile(int n) const {
        return {n % across() * TOKENS, n / across() % down() * COLUMNS, n / across() / down()};
    }
};

__device__ void wait(u32 barrier, u32 lap) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 "@!done bra again; }" :: "r"(barrier), "r"(lap) : "memory");
}

// Weights are read once. Tokens are read by every program, and take no hint.
__device__ void fetch(const TensorMap &map, int slice, int line, u32 to, u32 full, bool once) {
#define FETCH(hint, policy) asm volatile( \
    "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" hint \
    "[%0], [%1, {0, %2, %3}], [%4]" policy ";" \
    :: "r"(to), "l"(&map), "r"(line), "r"(slice), "r"(full), "l"(evict_first()) : "memory")
    if (once) FETCH(".L2::cache_hint", ", %5"); else FETCH("", "");
}

__device__ void supply(const TensorMap &x, const TensorMap &weights, Sizes sizes) {
    Stage for_next_weights, for_next_tokens;
    auto fetch_weights = [&](Tile tile, int slice) {
        Stage &stage = for_next_weights;
        wait(stage.free(), stage.lap ^ 1);
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :: "r"(stage.full()), "n"(STAGE_BYTES) : "memory");
        UNROLL for (int half = 0; half <= GATED; half++)
            fetch(weights, tile.part * sizes.slices + slice, tile.column + half * sizes.width,
                  stage.weights() + half * COLUMNS * LINE_BYTES, stage.full(), true);
        stage.advance();
    };
    int early = min(sizes.slices, STAGES);
    for (int slice = 0; slice < early; slice++) fetch_weights(sizes.tile(blockIdx.x), slice);
    take_turn();
    for (int n = blockIdx.x; n < sizes.tiles(); n += gridDim.x, early = 0) {
        Tile tile = sizes.tile(n);
        for (int slice = 0; slice < sizes.slices; slice++) {
            Stage &stage = for_next_tokens;
            if (slice >= early) fetch_weights(tile, slice);
            fetch(x, tile.part * sizes.slices + slice, tile.token, stage.x(), stage.full(), false);
            stage.advance();
        }
    }
}

// For the matrix units: lines of 128 bytes, swizzled in blocks of eight.
__device__ u64 describe(u32 at) { return (at & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62; }

// Each four warps sum 64 tokens. While they wait, the other four have the matrix units.
__device__ void sum(float (&sums)[OUTPUTS / 2], int slices, Stage &stage) {
    // The shuffle shows the compiler that a warp agrees on it.
    u32 own = __shfl_sync(~0u, threadIdx.x / 128, 0) * 64 * LINE_BYTES;
    for (int slice = 0; slice < slices; slice++, stage.advance()) {
        wait(stage.full(), stage.lap);
        u64 left = describe(stage.x() + own), right = describe(stage.weights());
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        UNROLL for (int step = 0; step < SLICE / 16; step++)
            ADD_PRODUCT(sums, left + 2 * step, right + 2 * step);
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
        if (threadIdx.x % 32 == 0)
            asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(stage.free()) : "memory");
    }
    // Keeps the compiler from reading the sums before the last wait.
    UNROLL for (float &it : sums) asm volatile("" : "+f"(it) :: "memory");
}

__device__ float2 swapped(float2 it) {
    return {__shfl_xor_sync(~0u, it.x, 1), __shfl_xor_sync(~0u, it.y, 1)};
}
__device__ u32 swapped(u32 it) { return __shfl_xor_sync(~0u, it, 1); }

#if GATED
typedef bf16 Out;

__device__ float gate(float gate, float up) {
    float result;
    asm(GATE : "=&f"(result) : "f"(gate), "f"(up));
    return result;
}

__device__ u32 two_results(const float *at) {
    return rounded(gate(at[0], at[COLUMNS / 2]), gate(at[1], at[COLUMNS / 2 + 1]));
}
#elif NARROW
typedef bf16 Out;

__device__ u32 two_results(const float *at) { return rounded(at[0], at[1]); }
#else
typedef float Out;

__device__ float2 two_results(const float *at) { return {at[0], at[1]}; }
#endif

// Of each eight columns a thread has two, for two tokens that are eight apart.
__device__ void store(float (&sums)[OUTPUTS / 2], Tile tile, const bf16 *bias, Out *out, Sizes sizes) {
    int lane = threadIdx.x % 32, token = tile.token + threadIdx.x / 32 * 16 + lane / 4;
    int column = tile.column + lane % 4 * 2, odd = lane % 2;
    if (!GATED && bias && tile.part == 0)
        UNROLL for (int at = 0; at < COLUMNS / 2; at++)
            sums[at] += widened(bias[min(column + at / 4 * 8, sizes.width - 2) + at % 2]);
    // Neighbours trade, so that each can store four columns at once.
    typedef decltype(two_results(sums)) Two;
    struct alignas(2 * sizeof(Two)) Four { Two first, second; };
    column += 6 * odd;
    out += ((u64)tile.part * sizes.count + token) * sizes.width + column;
    UNROLL for (int at = 0; at < COLUMNS / 2; at += 8)
        UNROLL for (int row = 0; row < 2; row++) {
            Two near = two_results(sums + at + 2 * row), far = two_results(sums + at + 2 * row + 4);
            Two got = swapped(odd ? near : far);
            if (token + 8 * row < sizes.count && column + 2 * at < sizes.width)
                *(Four *)(out + 8 * row * sizes.width + 2 * at) = odd ? Four{got, far} : Four{near, got};
        }
}

// Few registers leave room for the small kernels on either side of this one.
extern "C" __global__ __maxnreg__(OUTPUTS / 2 + 32)
void product(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weights, const bf16 *bias,
             Out *out, int count, int width, int parts, int slices) {
    Sizes sizes{count, width, parts, slices};
    if (Stage own{threadIdx.x}; own.index < STAGES)
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; mbarrier.init.shared::cta.b64 [%1], %2;"
                     "fence.mbarrier_init.release.cluster;"
                     :: "r"(own.full()), "r"(own.free()), "n"(SUMMING_WARPS) : "memory");
    if (threadIdx.x == 32 * SUMMING_WARPS)
        asm volatile("prefetch.tensormap [%0]; prefetch.tensormap [%1];" :: "l"(&weights), "l"(&x));
    __syncthreads();
    if (__shfl_sync(~0u, threadIdx.x / 32, 0) == SUMMING_WARPS) {
        if (threadIdx.x % 32 == 0) supply(x, weights, sizes);
        return;
    }
    take_turn();
    let_next_start();
    Stage stage;
    for (int n = blockIdx.x; n < sizes.tiles(); n += gridDim.x) {
        float sums[OUTPUTS / 2] = {};
        sum(sums, slices, stage);
        store(sums, sizes.tile(n), bias, out, sizes);
    }
}
