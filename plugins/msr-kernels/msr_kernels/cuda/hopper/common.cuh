// Comes before each kernel's source.

typedef unsigned short bf16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define UNROLL _Pragma("unroll")

extern __shared__ __align__(1024) char ring[];

// For the L2 cache. What is read only once should not push out what the next kernel reads.
__device__ u64 evict_first() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

// As in `overlap.py`.
__device__ void let_next_start() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
__device__ void take_turn() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

__device__ float widened(bf16 it) { return __uint_as_float((u32)it << 16); }
__device__ float widened(float it) { return it; }

// To two bf16.
__device__ u32 rounded(float first, float second) {
    u32 both;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(second), "f"(first));
    return both;
}
