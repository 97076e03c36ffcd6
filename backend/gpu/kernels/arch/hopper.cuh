// Hopper's instructions: TMA, mbarriers, clusters and wgmma.
#pragma once
#include "arch/primitives.cuh"

namespace hopper {

using ptx::shared_address;

constexpr int WARPGROUP = 128;

// A TMA descriptor, which the driver encodes. It must be read in place, from a __grid_constant__ argument.
struct alignas(64) TensorMap {
    u64 opaque[16];
};

GYRE_INLINE u32 cluster_rank() {
    u32 rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

// True in one lane of a warp that calls it together. The compiler then keeps that lane's values in uniform registers.
GYRE_INLINE bool is_elected() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

GYRE_INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The arrive and the wait of a relaxed cluster barrier, which orders no memory.
GYRE_INLINE void enter_cluster_barrier() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
GYRE_INLINE void leave_cluster_barrier() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
GYRE_INLINE void meet_cluster() { enter_cluster_barrier(), leave_cluster_barrier(); }

// Distributed shared memory: `shared` in CTA `rank` of the cluster.
template <class T>
GYRE_INLINE const T& in_block(u32 rank, const T& shared) {
    const T* remote;
    asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(&shared), "r"(rank));
    return *remote;
}

// Named barriers, of which 0 is __syncthreads. `threads` counts those that wait and those that only arrive.
GYRE_INLINE void sync_named(int name, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory"); }
GYRE_INLINE void arrive_named(int name, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory"); }

template <int Count>
GYRE_INLINE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
GYRE_INLINE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// An mbarrier in shared memory. A phase completes when all its arrivals and all its expected bytes are in.
struct MBarrier {
    u64 state;

    GYRE_INLINE void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }

    // Followed by a cluster barrier, makes initialized mbarriers visible to other CTAs and to TMA.
    static GYRE_INLINE void publish() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

    GYRE_INLINE void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }

    GYRE_INLINE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }

    // Arrives at this mbarrier in CTA `rank` of the cluster.
    GYRE_INLINE void arrive_in(u32 rank) {
        asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
                     ::"r"(shared_address(this)), "r"(rank) : "memory");
    }

    // Whether `wait` would return at once.
    GYRE_INLINE bool has_ended(int parity) {
        u32 ended;
        asm volatile("{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; selp.u32 %0, 1, 0, done; }"
                     : "=r"(ended) : "r"(shared_address(this)), "r"(parity) : "memory");
        return ended;
    }

    // Waits for the latest phase with this parity to complete. A new mbarrier acts as if an odd phase just had.
    GYRE_INLINE void wait(int parity) {
        asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
                     ::"r"(shared_address(this)), "r"(parity) : "memory");
    }
};

// Stores `value` to `to_shared` in CTA `rank` of the cluster, and completes its bytes on `barrier` there. NVRTC 12.0
// lacks the instruction that does both.
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ == 0
#define GYRE_STORE(vector, bytes, values) \
    " st.shared::cluster." vector ".f32 [to], {" values "}; fence.acq_rel.cluster;" \
    " mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [mbar], " bytes ";"
#else
#define GYRE_STORE(vector, bytes, values) \
    " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes." vector ".f32 [to], {" values "}, [mbar];"
#endif
#define GYRE_SEND(vector, bytes, values) \
    "{ .reg .b32 to, mbar; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 mbar, %1, %2;" \
    GYRE_STORE(vector, bytes, values) " }" \
        ::"r"(shared_address(&to_shared)), "r"(shared_address(&barrier)), "r"(rank), "f"(value.x), "f"(value.y)
GYRE_INLINE void send_to_block(u32 rank, float2& to_shared, const float2& value, MBarrier& barrier) {
    asm volatile(GYRE_SEND("v2", "8", "%3, %4") : "memory");
}
GYRE_INLINE void send_to_block(u32 rank, float4& to_shared, const float4& value, MBarrier& barrier) {
    asm volatile(GYRE_SEND("v4", "16", "%3, %4, %5, %6"), "f"(value.z), "f"(value.w) : "memory");
}
#undef GYRE_SEND
#undef GYRE_STORE

// A stage of a multistage pipeline, with the parity of its current phase.
template <int Stages>
struct PipelineState {
    u32 stage = 0;
    u32 parity = 0;

    GYRE_INLINE void advance() {
        if (++stage == Stages) stage = 0, parity ^= 1;
    }

    GYRE_INLINE void skip(u32 steps) {
        parity ^= (stage + steps) / Stages % 2;
        stage = (stage + steps) % Stages;
    }
};

GYRE_INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// On RTX 50, a copy whose target might be in another CTA is a call into the driver. NVRTC before 12.8 has no other.
#if !GYRE_CLUSTERS && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define GYRE_BULK_COPY "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes"
#else
#define GYRE_BULK_COPY "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
#endif

// Copies `bytes`, a multiple of 16 as both addresses are, and counts them on `barrier`.
GYRE_INLINE void bulk_copy(void* shared, const void* global, int bytes, MBarrier& barrier) {
    asm volatile(GYRE_BULK_COPY " [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(&barrier)) : "memory");
}

// As `bulk_copy`, for data that the L2 cache should drop first.
GYRE_INLINE void bulk_copy_evict_first(void* shared, const void* global, u32 bytes, MBarrier& barrier) {
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy; "
                 GYRE_BULK_COPY ".L2::cache_hint [%0], [%1], %2, [%3], policy; }"
                 ::"r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(&barrier)) : "memory");
}

// A TMA load of the box at `byte`, `row` to `shared`, completing its bytes on `barrier`. It is multicast to `Blocks`
// CTAs of the cluster.
template <int Blocks>
GYRE_INLINE void tma_load(void* shared, const TensorMap& map, int byte, int row, MBarrier& barrier) {
    if constexpr (Blocks == 1) {
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                     ::"r"(shared_address(shared)), "l"(&map), "r"(byte), "r"(row), "r"(shared_address(&barrier)) : "memory");
    } else {
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                     " [%0], [%1, {%2, %3}], [%4], %5;"
                     ::"r"(shared_address(shared)), "l"(&map), "r"(byte), "r"(row), "r"(shared_address(&barrier)),
                       "h"(u16((1 << Blocks) - 1)) : "memory");
    }
}

// The same, where `is_read_once` tells the L2 cache to drop the data first.
template <int Blocks = 1>
GYRE_INLINE void tma_stream(void* shared, const TensorMap& map, int byte, int row, MBarrier& barrier, bool is_read_once) {
    if (!is_read_once) return tma_load<Blocks>(shared, map, byte, row, barrier);
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    if constexpr (Blocks == 1) {
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;"
                     ::"r"(shared_address(shared)), "l"(&map), "r"(byte), "r"(row), "r"(shared_address(&barrier)), "l"(policy) : "memory");
    } else {
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
                     " [%0], [%1, {%2, %3}], [%4], %5, %6;"
                     ::"r"(shared_address(shared)), "l"(&map), "r"(byte), "r"(row), "r"(shared_address(&barrier)),
                       "h"(u16((1 << Blocks) - 1)), "l"(policy) : "memory");
    }
}

// The same for one CTA, from a descriptor with four axes.
GYRE_INLINE void tma_load_4d(void* shared, const TensorMap& map, int byte, int row, int plane, int volume, MBarrier& barrier, bool is_read_once) {
    if (is_read_once) {
        asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
                     " cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], policy; }"
                     ::"r"(shared_address(shared)), "l"(&map), "r"(byte), "r"(row), "r"(plane), "r"(volume), "r"(shared_address(&barrier)) : "memory");
    } else {
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
                     ::"r"(shared_address(shared)), "l"(&map), "r"(byte), "r"(row), "r"(plane), "r"(volume), "r"(shared_address(&barrier)) : "memory");
    }
}

// A wgmma descriptor for an operand that TMA wrote with the 128-byte swizzle, so in groups of eight rows that lie 1024
// bytes apart. Adding 1 advances it by 16 bytes.
GYRE_INLINE u64 smem_descriptor(const void* shared) {
    constexpr u64 SWIZZLE_128 = 1ull << 62, BLOCK_STRIDE = u64(1024 / 16) << 32, UNUSED_STRIDE = 1ull << 16;
    return SWIZZLE_128 | BLOCK_STRIDE | UNUSED_STRIDE | (shared_address(shared) & 0x3ffff) / 16;
}

// The same for a B operand stored as K rows of N. Each 64 columns are a box of `box_bytes`.
GYRE_INLINE u64 transposed_smem_descriptor(const void* shared, u32 box_bytes) {
    return smem_descriptor(shared) + (u64(box_bytes / 16 - 1) << 16);
}

// The same for an operand with no swizzle, whose core matrices of 8 rows by 16 bytes lie whole, and first along its rows
// of `row_bytes`. Adding CORE_K_STEP advances it by 32 bytes of each row.
constexpr int CORE_K_STEP = 2 * 128 / 16;
GYRE_INLINE u64 core_descriptor(const void* shared, u32 row_bytes) {
    return u64(8 * row_bytes / 16) << 32 | u64(128 / 16) << 16 | (shared_address(shared) & 0x3ffff) / 16;
}

// Followed by a barrier, makes this thread's writes to shared memory visible to wgmma.
GYRE_INLINE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Makes the writes to global memory that this thread sees visible to its TMA loads.
GYRE_INLINE void fence_global_proxy_async() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

GYRE_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
GYRE_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int GroupsLeft>
GYRE_INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(GroupsLeft) : "memory");
}

// The compiler does not know that a wgmma completes at the wait, so this keeps uses of its registers after it.
template <int Count>
GYRE_INLINE void pin(int (&acc)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(acc[i])::"memory");
}

template <int Count>
GYRE_INLINE void pin(float (&acc)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(acc[i])::"memory");
}

template <int Count>
GYRE_INLINE void pin(u32 (&operands)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(operands[i])::"memory");
}

// A thread's first accumulators as a wgmma's text names them, and as its operands.
#define GYRE_LIST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define GYRE_LIST_16 GYRE_LIST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define GYRE_LIST_32 GYRE_LIST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define GYRE_LIST_48 GYRE_LIST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define GYRE_LIST_64 GYRE_LIST_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define GYRE_LIST_80 GYRE_LIST_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define GYRE_LIST_96 GYRE_LIST_80 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define GYRE_LIST_112 GYRE_LIST_96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define GYRE_LIST_128 GYRE_LIST_112 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define GYRE_ACC_4(type, i) type(acc[i]), type(acc[i + 1]), type(acc[i + 2]), type(acc[i + 3])
#define GYRE_ACC_8(type, i) GYRE_ACC_4(type, i), GYRE_ACC_4(type, i + 4)
#define GYRE_ACC_16(type, i) GYRE_ACC_8(type, i), GYRE_ACC_8(type, i + 8)
#define GYRE_ACC_32(type, i) GYRE_ACC_16(type, i), GYRE_ACC_16(type, i + 16)
#define GYRE_ACC_48(type, i) GYRE_ACC_32(type, i), GYRE_ACC_16(type, i + 32)
#define GYRE_ACC_64(type, i) GYRE_ACC_32(type, i), GYRE_ACC_32(type, i + 32)
#define GYRE_ACC_96(type, i) GYRE_ACC_64(type, i), GYRE_ACC_32(type, i + 64)
#define GYRE_ACC_128(type, i) GYRE_ACC_64(type, i), GYRE_ACC_64(type, i + 64)

// `wgmma_s8` issues a wgmma with M = 64, K = 32 bytes, and N twice the accumulators of a thread. Warp w holds rows 16w
// to 16w + 15, laid out as a strip of the atoms of `arch/mma.cuh`. The macro's strings number the inputs.
#define GYRE_WGMMA_S8(N, COUNT, A_B, ACCUMULATES) \
    GYRE_INLINE void wgmma_s8(int (&acc)[COUNT], u64 a, u64 b, int accumulates) { \
        asm volatile("{ .reg .pred p; setp.ne.b32 p, " ACCUMULATES ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k32.s32.s8.s8 {" \
                     GYRE_LIST_##COUNT "}, " A_B ", p; }" \
                     : GYRE_ACC_##COUNT("+r", 0) : "l"(a), "l"(b), "r"(accumulates)); \
    }
GYRE_WGMMA_S8(128, 64, "%64, %65", "%66")
GYRE_WGMMA_S8(192, 96, "%96, %97", "%98")

// The same for unsigned bytes. Each warp passes its rows of A in registers, as an A fragment of `arch/mma.cuh`.
GYRE_INLINE void wgmma_u8(int (&acc)[64], const u32 (&a)[4], u64 b, int accumulates) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %69, 0; wgmma.mma_async.sync.aligned.m64n128k32.s32.u8.u8 {" GYRE_LIST_64 "}, {%64, %65, %66, %67}, %68, p; }"
                 : GYRE_ACC_64("+r", 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(accumulates));
}

// The same for F16 values.
#define GYRE_WGMMA_F16(N, COUNT, A_B, ACCUMULATES, TRANSPOSED) \
    template <bool Transposed> \
    GYRE_INLINE void wgmma_f16(float (&acc)[COUNT], const u32 (&a)[4], u64 b, int accumulates) { \
        asm volatile("{ .reg .pred p; setp.ne.b32 p, " ACCUMULATES ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" \
                     GYRE_LIST_##COUNT "}, " A_B ", p, 1, 1, " TRANSPOSED "; }" \
                     : GYRE_ACC_##COUNT("+f", 0) \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(accumulates), "n"(int(Transposed))); \
    }
GYRE_WGMMA_F16(16, 8, "{%8, %9, %10, %11}, %12", "%13", "%14")
GYRE_WGMMA_F16(32, 16, "{%16, %17, %18, %19}, %20", "%21", "%22")
GYRE_WGMMA_F16(64, 32, "{%32, %33, %34, %35}, %36", "%37", "%38")
GYRE_WGMMA_F16(128, 64, "{%64, %65, %66, %67}, %68", "%69", "%70")
GYRE_WGMMA_F16(256, 128, "{%128, %129, %130, %131}, %132", "%133", "%134")

// The same with A in shared memory.
#define GYRE_WGMMA_F16_SHARED(N, COUNT, A_B, ACCUMULATES) \
    GYRE_INLINE void wgmma_f16(float (&acc)[COUNT], u64 a, u64 b, int accumulates) { \
        asm volatile("{ .reg .pred p; setp.ne.b32 p, " ACCUMULATES ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" \
                     GYRE_LIST_##COUNT "}, " A_B ", p, 1, 1, 0, 0; }" \
                     : GYRE_ACC_##COUNT("+f", 0) : "l"(a), "l"(b), "r"(accumulates)); \
    }
GYRE_WGMMA_F16_SHARED(32, 16, "%16, %17", "%18")
GYRE_WGMMA_F16_SHARED(64, 32, "%32, %33", "%34")
GYRE_WGMMA_F16_SHARED(96, 48, "%48, %49", "%50")
GYRE_WGMMA_F16_SHARED(128, 64, "%64, %65", "%66")

}  // namespace hopper
