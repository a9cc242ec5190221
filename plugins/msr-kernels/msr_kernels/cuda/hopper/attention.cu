// A decoding step's attention over pages, from the projection on: the heads' norms, their rotation, the write
// to the cache and the sum. A program serves one token's group of heads, which share their keys. Each of its
// warps takes a quarter of every page, and they meet only at the end.
//
// `attention.py` defines the layer (DIM, GROUP, HEAD_NORMS, OFFSET, TURNED, and WINDOW and CAP, or 0 for none),
// its inputs (PROJECTED, PARTS, ANGLES), SLOTS, and how rows are cut: PAGE, SPLITS and LEAST_SPLIT.

constexpr int WARPS = 4, THREADS = 32 * WARPS, KEYS = PAGE / WARPS, LINES = GROUP + 2;
constexpr u32 LINE_BYTES = 2 * DIM, SLOT_BYTES = KEYS * LINE_BYTES, WARP_BYTES = SLOTS * SLOT_BYTES;
constexpr float LOWEST = -1e30f;

// The token's queries, then its key and its value.
__shared__ __align__(16) bf16 lines[LINES][DIM];

// A head's sums over some of the keys, whose weights are scaled by 2 ** -top and come to `mass`.
struct Partial { float sums[DIM], top, mass; };
static_assert(KEYS == 16 && GROUP <= 8 && GROUP * sizeof(Partial) <= WARP_BYTES);

__device__ float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ float capped(float score) {
    float cap = CAP;
    return cap > 0 ? cap * tanhf(score * (1 / cap)) : score;
}

__device__ void add_product(float (&sums)[4], uint4 left, uint2 right) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        "{%0, %1, %2, %3};" : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y));
}

__device__ u32 transposed(u32 it) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(it));
    return it;
}

// One head's keys and values in one row.
struct Cache {
    bf16 *keys, *values;
    const int *pages;
    __device__ int page(u32 position) const { return __ldg(pages + position / PAGE); }
    __device__ u64 at(int page, u32 position) const {
        return ((u64)page * gridDim.x * PAGE + position % PAGE) * DIM;
    }
};

// A warp's ring of slots, through which its runs of keys and of values come in turn. The pieces of 16 bytes
// in a line are shuffled by the line's number, so that eight lines are read from different banks.
struct Feed {
    Cache cache;
    // The first position of the next run to ask for, and the end of those that the cache has.
    int next, end;
    // Looked up a run ahead, so that asking never waits for it.
    int page = next < end ? cache.page(next) : 0, next_page = 0;
    u32 slot = 0;

    __device__ u32 base() const {
        return __cvta_generic_to_shared(ring) + threadIdx.x / 32 * WARP_BYTES + slot * SLOT_BYTES;
    }

    // Asks for one more run, in the place of the one that was read last.
    __device__ void refill(bool values) {
        constexpr u32 PIECES = LINE_BYTES / 16;
        __syncwarp();
        if (!values && next + PAGE < end) next_page = cache.page(next + PAGE);
        if (next < end) {
            u32 lane = threadIdx.x % 32, piece = lane % PIECES, first = lane / PIECES;
            const bf16 *from = (values ? cache.values : cache.keys) + cache.at(page, next) + 8 * lane;
            UNROLL for (u32 done = 0; done < KEYS; done += 32 / PIECES)
                if (u32 line = first + done; (int)line < end - next)
                    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;"
                                 :: "r"(base() + line * LINE_BYTES + (piece ^ line % 8) * 16),
                                    "l"(from + done * DIM), "l"(evict_first()) : "memory");
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
        if (values) next += PAGE, page = next_page;
        slot = slot + 1 == SLOTS ? 0 : slot + 1;
    }

    // The oldest run, as tiles of keys by dimensions, or of dimensions by values. `newest` stands in for the
    // lines from `known` on, which the cache does not have.
    template <bool VALUES>
    __device__ void read(uint4 (&tiles)[DIM / 16], int known, const bf16 *newest) {
        asm volatile("cp.async.wait_group %0;" :: "n"(SLOTS - 1) : "memory");
        __syncwarp();
        u32 lane = threadIdx.x % 32, line = VALUES ? lane % 8 + lane / 16 * 8 : lane % 16;
        u32 piece = (VALUES ? lane / 8 % 2 : lane / 16) ^ ((int)line < known ? line % 8 : 0);
        u32 start = (int)line < known ? base() + line * LINE_BYTES : (u32)__cvta_generic_to_shared(newest);
        UNROLL for (u32 d = 0; d < DIM / 16; d++) {
            uint4 &it = tiles[d];
#define READ(how) asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
    : "=r"(it.x), "=r"(it.y), "=r"(it.z), "=r"(it.w) : "r"(start + (piece ^ 2 * d) * 16) : "memory")
            if (VALUES) READ(".trans"); else READ("");
        }
    }
};

// Keys and dimensions are the tall side of the products, and heads the narrow one: a thread has two of them.
__device__ void attend(Feed feed, int first, int oldest, int end, float scale, Partial *out) {
    int line = threadIdx.x % 32 / 4, pair = threadIdx.x % 4;
    float sums[DIM / 16][4] = {}, top[2] = {LOWEST, LOWEST}, mass[2] = {};
    const u32 *own_query = (const u32 *)lines[min(line, GROUP - 1)] + pair;
    uint2 query[DIM / 16];
    UNROLL for (int d = 0; d < DIM / 16; d++) query[d] = {own_query[8 * d], own_query[8 * d + 4]};
    for (; first < end; first += PAGE) {
        uint4 tiles[DIM / 16];
        float halves[2][4] = {}, scores[4];
        feed.read<false>(tiles, feed.end - first, lines[GROUP]);
        UNROLL for (int d = 0; d < DIM / 16; d++) add_product(halves[d % 2], tiles[d], query[d]);
        feed.refill(SLOTS % 2);
        UNROLL for (int n = 0; n < 4; n++) {
            int key = first + line + n / 2 * 8;
            bool seen = key < end && (!WINDOW || key >= oldest);
            scores[n] = seen ? capped((halves[0][n] + halves[1][n]) * scale) : 2 * LOWEST;
        }
        UNROLL for (int head = 0; head < 2; head++) {
            float best = fmaxf(top[head], fmaxf(scores[head], scores[head + 2]));
            UNROLL for (int apart = 4; apart < 32; apart *= 2)
                best = fmaxf(best, __shfl_xor_sync(~0u, best, apart));
            float fade = power_of_two(top[head] - best);
            UNROLL for (int n = head; n < 4; n += 2) {
                scores[n] = power_of_two(scores[n] - best);
                UNROLL for (auto &it : sums) it[n] *= fade;
            }
            top[head] = best, mass[head] = fmaf(mass[head], fade, scores[head] + scores[head + 2]);
        }
        uint2 weights{transposed(rounded(scores[0], scores[1])), transposed(rounded(scores[2], scores[3]))};
        feed.read<true>(tiles, feed.end - first, lines[GROUP + 1]);
        UNROLL for (int d = 0; d < DIM / 16; d++) add_product(sums[d], tiles[d], weights);
        feed.refill(1 - SLOTS % 2);
    }
    UNROLL for (int head = 0; head < 2; head++) {
        UNROLL for (int apart = 4; apart < 32; apart *= 2)
            mass[head] += __shfl_xor_sync(~0u, mass[head], apart);
        if (2 * pair + head >= GROUP) continue;
        Partial &own = out[2 * pair + head];
        own.top = top[head], own.mass = mass[head];
        UNROLL for (int n = 0; n < DIM / 8; n++) own.sums[8 * n + line] = sums[n / 2][n % 2 * 2 + head];
    }
}

struct Joined { float sum, top, mass; };

// One dimension of the partials that `read` gives, in their own order rather than that of their arrival.
template <int MOST, typename Read>
__device__ Joined join(Read read) {
    Joined parts[MOST], all{0, LOWEST, 0};
    UNROLL for (int n = 0; n < MOST; n++) parts[n] = read(n);
    UNROLL for (Joined it : parts) all.top = fmaxf(all.top, it.top);
    UNROLL for (Joined it : parts) {
        float share = power_of_two(it.top - all.top);
        all.sum = fmaf(it.sum, share, all.sum), all.mass = fmaf(it.mass, share, all.mass);
    }
    return all;
}

// How far from its own number a lane's dimension n lies, which turns with its dimension n + DIM / 64. Those that
// stay as they are make pairs too, which turn by no angle.
__device__ int offset(int n, int lane) {
    if (TURNED == 0 || TURNED == DIM / 2) return 32 * n;
    int first = 32 * (n % (DIM / 64)), second = n / (DIM / 64);
    return first + (first + lane < TURNED ? second * TURNED : second ? DIM / 2 : TURNED);
}

// Fills `lines`. A warp takes one at a time.
__device__ void rotate(const PROJECTED *qkv, const float *cosines, const float *sines, const bf16 *q_norm,
                       const bf16 *k_norm, float eps) {
    constexpr int ROUNDS = (LINES + WARPS - 1) / WARPS, EACH = DIM / 32;
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, width = gridDim.x * LINES * DIM;
    float x[ROUNDS][EACH] = {}, cos[EACH / 2], sin[EACH / 2];
    UNROLL for (int n = 0; n < EACH / 2; n++) {
        bool turns = TURNED == DIM / 2 || 32 * n + lane < TURNED;
        cos[n] = turns ? cosines[32 * n + lane] : 1, sin[n] = turns ? sines[32 * n + lane] : 0;
    }
    take_turn();
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        int line = min(round * WARPS + warp, LINES - 1);
        int head = line < GROUP ? blockIdx.x * GROUP + line : line * gridDim.x + blockIdx.x;
        const PROJECTED *from = qkv + blockIdx.y * width + head * DIM + lane;
        UNROLL for (int part = 0; part < PARTS; part++)
            UNROLL for (int n = 0; n < EACH; n++)
                x[round][n] += widened(__ldcg(from + part * gridDim.y * width + offset(n, lane)));
    }
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        int line = round * WARPS + warp;
        float *own = x[round];
        if (HEAD_NORMS && line <= GROUP) {
            float squares = 0;
            UNROLL for (int n = 0; n < EACH; n++) squares = fmaf(own[n], own[n], squares);
            UNROLL for (int apart = 1; apart < 32; apart *= 2)
                squares += __shfl_xor_sync(~0u, squares, apart);
            const bf16 *gains = (line < GROUP ? q_norm : k_norm) + lane;
            UNROLL for (int n = 0; n < EACH; n++) {
                float gain = widened(gains[offset(n, lane)]);
                own[n] *= rsqrtf(squares / DIM + eps) * (OFFSET ? gain + (float)OFFSET : gain);
            }
        }
        UNROLL for (int n = 0; n < EACH / 2; n++) {
            float low = own[n], high = own[n + EACH / 2];
            u32 both = line > GROUP ? rounded(low, high)
                : rounded(fmaf(low, cos[n], -high * sin[n]), fmaf(high, cos[n], low * sin[n]));
            if (line < LINES) {
                lines[line][offset(n, lane) + lane] = both;
                lines[line][offset(n + EACH / 2, lane) + lane] = both >> 16;
            }
        }
    }
}

// Without `out`, it only writes to the cache. With `fresh`, the kernel before it may have written there.
extern "C" __global__ __launch_bounds__(THREADS, DIM > 128 ? 2 : 4)
void attention(const PROJECTED *qkv, const float *cosines, const float *sines, const bf16 *q_norm,
               const bf16 *k_norm, const int *rows, const int *positions, const int *pages, bf16 *keys,
               bf16 *values, Partial *splits_done, u32 *arrived, bf16 *out, int width, int fresh,
               float eps, float scale, const int *angles) {
    int row = rows[blockIdx.y], position = positions[blockIdx.y], group = blockIdx.y * gridDim.x + blockIdx.x;
    int angle = ANGLES ? angles[blockIdx.y] : position;
    // The splits start with the page of the oldest key that the token sees.
    int oldest = WINDOW ? max(position + 1 - WINDOW, 0) : 0, base = oldest / PAGE * PAGE, last = position - base;
    int span = max((last / (SPLITS * PAGE) + 1) * PAGE, LEAST_SPLIT);
    if (last < 2 * LEAST_SPLIT) span = last + 1;
    int splits = row < 0 ? 0 : last / span + 1;
    if (blockIdx.z >= splits) return;
    Cache cache{keys + blockIdx.x * PAGE * DIM, values + blockIdx.x * PAGE * DIM, pages + row * width};
    auto of_warp = [](int warp) { return (Partial *)(ring + warp * WARP_BYTES); };
    // A thread's share of the results. Spare threads do the last one again.
    constexpr int RESULTS = (GROUP * DIM + THREADS - 1) / THREADS;
    auto result = [](u32 n) { return min(n * THREADS + threadIdx.x, GROUP * DIM - 1); };
    Joined all[RESULTS];
    splits_done += group * SPLITS * GROUP;

    if (fresh) take_turn();
    for (int split = blockIdx.z; split < splits; split += gridDim.z) {
        int start = base + split * span;
        int first = start + threadIdx.x / 32 * KEYS, end = min(start + span, position + 1);
        Feed feed{cache, first, out ? min(end, position) : 0};
        UNROLL for (int slot = 0; slot < SLOTS; slot++) feed.refill(slot % 2);
        if (split == blockIdx.z) {
            u64 place = cache.at(cache.page(position), position) + threadIdx.x;
            rotate(qkv, cosines + angle * TURNED, sines + angle * TURNED, q_norm, k_norm, eps);
            if (!out) let_next_start();
            __syncthreads();
            if (split == 0 && threadIdx.x < DIM)
                UNROLL for (int done = 0; done < DIM; done += THREADS) {
                    cache.keys[place + done] = lines[GROUP][done + threadIdx.x];
                    cache.values[place + done] = lines[GROUP + 1][done + threadIdx.x];
                }
        }
        if (!out) return;
        attend(feed, first, oldest, end, scale, of_warp(threadIdx.x / 32));
        // Started earlier, the next product's programs would crowd into the gaps between these.
        let_next_start();
        __syncthreads();
        UNROLL for (int n = 0; n < RESULTS; n++) {
            u32 head = result(n) / DIM, dim = result(n) % DIM;
            Joined it = join<WARPS>([&](int warp) {
                const Partial &it = of_warp(warp)[head];
                return Joined{it.sums[dim], it.top, it.mass};
            });
            Partial &own = splits_done[split * GROUP + head];
            if (splits == 1) out[group * GROUP * DIM + result(n)] = rounded(__fdividef(it.sum, it.mass), 0);
            if (splits > 1) own.sums[dim] = it.sum;
            if (splits > 1 && dim == 0) own.top = it.top, own.mass = it.mass;
        }
        if (splits == 1) return;
        __syncthreads();
    }

    // The last program joins up. One thread counts for each, after the others' stores. The count wraps to 0.
    u32 others = min(splits, gridDim.z) - 1, before = ~0u;
    if (threadIdx.x == 0)
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(before) : "l"(arrived + group), "r"(others) : "memory");
    if (!__syncthreads_or(before == others)) return;
    UNROLL for (int n = 0; n < RESULTS; n++)
        all[n] = join<SPLITS>([&](int split) {
            const Partial &it = splits_done[min(split, splits - 1) * GROUP + result(n) / DIM];
            Joined found{__ldcg(it.sums + result(n) % DIM), __ldcg(&it.top), __ldcg(&it.mass)};
            return split < splits ? found : Joined{0, LOWEST, 0};
        });
    UNROLL for (int n = 0; n < RESULTS; n++)
        out[group * GROUP * DIM + result(n)] = rounded(__fdividef(all[n].sum, all[n].mass), 0);
}
