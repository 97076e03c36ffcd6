// Takes the place of the kernels' arch/ptx.cuh, with a model of each instruction as the PTX manual gives
// it.
#pragma once

namespace sim {

constexpr unsigned whole_warp = 0xffffffff;

__forceinline__ void require_level(int level) {
    if (__CUDA_ARCH__ < 10 * level) sim_fail("this card lacks the instruction");
}

// ldmatrix.m8n8.x4.b16
struct Ldmatrix {
    const unsigned* row;
    unsigned words[4];

    SIM_UNCHECKED static void run(void* const* lanes) {
        for (int lane = 0; lane < 32; ++lane) {
            for (int matrix = 0; matrix < 4; ++matrix) {
                operands_of<Ldmatrix>(lanes, lane).words[matrix] =
                    operands_of<Ldmatrix>(lanes, 8 * matrix + lane / 4).row[lane % 4];
            }
        }
    }
};

// The same with .trans
struct LdmatrixTrans {
    const unsigned short* row;
    unsigned words[4];

    SIM_UNCHECKED static void run(void* const* lanes) {
        for (int lane = 0; lane < 32; ++lane) {
            for (int matrix = 0; matrix < 4; ++matrix) {
                const int row = 8 * matrix + lane % 4 * 2, column = lane / 4;
                const unsigned low = operands_of<LdmatrixTrans>(lanes, row).row[column];
                const unsigned high = operands_of<LdmatrixTrans>(lanes, row + 1).row[column];
                operands_of<LdmatrixTrans>(lanes, lane).words[matrix] = low | high << 16;
            }
        }
    }
};

// mma.row.col.s32.s8.s8.s32, or u8.u8, with M = 8 * Scale, N = 8 and K = 16 * Scale.
//
// With g = lane / 4 and t = lane % 4, byte i of a lane's `a` is row g + 8 * (i / 4 % 2) at k = 4t + i % 4 + 16 * (i /
// 8); byte i of `b` is column g at k = 4t + i % 4 + 16 * (i / 4); and accumulator i is row g + 8 * (i / 2), column 2t +
// i % 2.
template <int Scale, bool Unsigned>
struct Int8Mma {
    unsigned a[Scale * Scale], b[Scale];
    int acc[2 * Scale];

    SIM_UNCHECKED static void run(void* const* lanes) {
        constexpr int K = 16 * Scale;
        short rows[8 * Scale][K], columns[8][K];
        for (int lane = 0; lane < 32; ++lane) {
            const Int8Mma& mine = operands_of<Int8Mma>(lanes, lane);
            const auto *a = (const signed char*)mine.a, *b = (const signed char*)mine.b;
            constexpr int BITS = Unsigned ? 0xff : -1;
            const int g = lane / 4, t = lane % 4;
#pragma GCC unroll 16
            for (int i = 0; i < 4 * Scale * Scale; ++i)
                rows[g + 8 * (i / 4 % 2)][4 * t + i % 4 + 16 * (i / 8)] = a[i] & BITS;
#pragma GCC unroll 8
            for (int i = 0; i < 4 * Scale; ++i) columns[g][4 * t + i % 4 + 16 * (i / 4)] = b[i] & BITS;
        }
        for (int lane = 0; lane < 32; ++lane) {
            for (int i = 0; i < 2 * Scale; ++i) {
                const short *row = rows[lane / 4 + 8 * (i / 2)], *column = columns[lane % 4 * 2 + i % 2];
                int sum = 0;
                for (int k = 0; k < K; ++k) sum += row[k] * column[k];
                static_cast<Int8Mma*>(lanes[lane])->acc[i] += sum;
            }
        }
    }
};

// mma.m16n8k16.row.col.f32 of F16 or BF16: `Int8Mma<2>` with a value in each two bytes.
template <bool IsBf16>
struct FloatMma {
    unsigned a[4], b[2];
    float acc[4];

    // Tensor cores round towards zero.
    SIM_UNCHECKED static void add_toward_zero(float& sum, float term) {
        constexpr unsigned long long beyond_f32 = (1 << 29) - 1;
        sum = __builtin_bit_cast(double, __builtin_bit_cast(unsigned long long, double(sum) + term) & ~beyond_f32);
    }

    SIM_UNCHECKED static void run(void* const* lanes) {
        float rows[16][16], columns[16][8], products[16][8] = {};
        for (int lane = 0; lane < 32; ++lane) {
            const FloatMma& mine = operands_of<FloatMma>(lanes, lane);
            const int g = lane / 4, t = lane % 4;
#pragma GCC unroll 8
            for (int i = 0; i < 8; ++i)
                rows[g + 8 * (i / 2 % 2)][2 * t + i % 2 + 8 * (i / 4)] = widen<IsBf16>(mine.a[i / 2], i % 2);
#pragma GCC unroll 4
            for (int i = 0; i < 4; ++i) columns[2 * t + i % 2 + 8 * (i / 2)][g] = widen<IsBf16>(mine.b[i / 2], i % 2);
        }
        for (int k = 0; k < 16; ++k) {
            for (int row = 0; row < 16; ++row) {
                for (int column = 0; column < 8; ++column)
                    products[row][column] += rows[row][k] * columns[k][column];
            }
        }
        for (int lane = 0; lane < 32; ++lane) {
            for (int i = 0; i < 4; ++i)
                add_toward_zero(static_cast<FloatMma*>(lanes[lane])->acc[i],
                              products[lane / 4 + 8 * (i / 2)][lane % 4 * 2 + i % 2]);
        }
    }
};

}  // namespace sim

namespace ptx {

#if __CUDA_ARCH__ >= 610
__forceinline__ int dot4(int a, int b, int sum) { return sim::dot4<true, true>(a, b, sum); }
__forceinline__ unsigned add_unsigned_bytes(unsigned bytes, unsigned sum) {
    return sim::dot4<false, false>(bytes, 0x01010101, sum);
}
#endif

template <bool Unsigned>
__forceinline__ unsigned pack_bytes(float a, float b, float c, float d) {
    sim::require_level(75);
    const auto byte = [](float value) {
        constexpr float LEAST = Unsigned ? 0 : -128;
        return value != value ? 0u : int(__builtin_rintf(fminf(fmaxf(value, LEAST), LEAST + 255))) & 0xffu;
    };
    return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}

__forceinline__ unsigned char* dynamic_shared() { return static_cast<unsigned char*>(sim_dynamic_shared()); }

__forceinline__ float half_to_float(unsigned short bits) { return float(__builtin_bit_cast(_Float16, bits)); }
__forceinline__ unsigned short float_to_half(float value) {
    return __builtin_bit_cast(unsigned short, _Float16(value));
}

__forceinline__ unsigned mask_and_flip(unsigned word, unsigned mask, unsigned flips) {
    return (word & mask) ^ flips;
}

using sim::fma_f16x2, sim::power_of_two, sim::repeat_half, sim::sub_f16x2;

// Blocks run one after another, so only an earlier one can have raised a flag.
__forceinline__ void raise_flag(unsigned* flag) { *flag = 1; }
__forceinline__ void await_flag(const unsigned* flag) { sim_await_flag(*flag); }

__forceinline__ void await_count(const unsigned* counter, unsigned least) { sim_await_flag(*counter >= least); }
__forceinline__ void count_released(unsigned* counter, unsigned last) { atomicInc(counter, last); }

__forceinline__ void store_relaxed(float4* to, const float4& value) { *to = value; }

// Kernels poll with it for values that are not zero.
__forceinline__ uint4 load_relaxed(const float4* from) {
    const uint4 bits = __builtin_bit_cast(uint4, *from);
    sim_await_flag(bits.x && bits.y && bits.z && bits.w);
    return bits;
}

__forceinline__ uint4 load_once(const uint4* from) {
    sim_check_global(from, sizeof *from);
    return *from;
}

// A prefetch never faults.
__forceinline__ void prefetch(const void*, unsigned) {}
__forceinline__ void prefetch_line(const void*) {}

// Grids never overlap here.
__forceinline__ void wait_for_prior_grids() { sim::require_level(90); }
__forceinline__ void release_next_grid() { sim::require_level(90); }

__forceinline__ void cp_async(void* shared, const void* global, int bytes) {
    sim::require_level(80);
    sim_copy_async(shared, global, 16, bytes);
}

__forceinline__ void cp_async_commit() {
    sim::require_level(80);
    sim_commit_copies();
}

template <int GroupsLeft>
__forceinline__ void cp_async_wait() {
    sim::require_level(80);
    sim_wait_copies(GroupsLeft);
}

__forceinline__ void ldmatrix(unsigned (&words)[4], const void* row) {
    sim::require_level(75);
    sim_check_shared(row, 16);
    sim::Ldmatrix mine{static_cast<const unsigned*>(row)};
    sim_meet_wave(sim::whole_warp, mine.run, &mine);
    __builtin_memcpy(words, mine.words, sizeof words);
}

template <bool Unsigned>
SIM_UNCHECKED inline void mma_8x8x16(int& even, int& odd, unsigned a, unsigned b) {
    sim::require_level(75);
    sim::Int8Mma<1, Unsigned> mine{{a}, {b}, {even, odd}};
    sim_meet_wave(sim::whole_warp, mine.run, &mine);
    even = mine.acc[0];
    odd = mine.acc[1];
}

template <bool Unsigned>
SIM_UNCHECKED inline void mma_16x8x32(int* acc, const unsigned (&a)[4], unsigned b0, unsigned b1) {
    sim::require_level(80);
    sim::Int8Mma<2, Unsigned> mine{{a[0], a[1], a[2], a[3]}, {b0, b1}, {acc[0], acc[1], acc[2], acc[3]}};
    sim_meet_wave(sim::whole_warp, mine.run, &mine);
    __builtin_memcpy(acc, mine.acc, sizeof mine.acc);
}

SIM_UNCHECKED inline void mma_16x8x16(int* acc, unsigned upper, unsigned lower, unsigned b) {
    mma_16x8x32<false>(acc, {upper, lower}, b, 0);
}

template <bool IsBf16>
SIM_UNCHECKED inline void mma_16x8x16(float* acc, const unsigned (&a)[4], unsigned b0, unsigned b1) {
    sim::require_level(80);
    sim::FloatMma<IsBf16> mine{{a[0], a[1], a[2], a[3]}, {b0, b1}, {acc[0], acc[1], acc[2], acc[3]}};
    sim_meet_wave(sim::whole_warp, mine.run, &mine);
    __builtin_memcpy(acc, mine.acc, sizeof mine.acc);
}

// As m16n8k16, with zeros for the second half of K.
SIM_UNCHECKED inline void mma_16x8x8(float* acc, unsigned upper, unsigned lower, unsigned b) {
    sim::require_level(75);
    sim::FloatMma<false> mine{{upper, lower}, {b}, {acc[0], acc[1], acc[2], acc[3]}};
    sim_meet_wave(sim::whole_warp, mine.run, &mine);
    __builtin_memcpy(acc, mine.acc, sizeof mine.acc);
}

__forceinline__ void ldmatrix_trans(unsigned (&words)[4], const void* row) {
    sim::require_level(75);
    sim_check_shared(row, 16);
    sim::LdmatrixTrans mine{static_cast<const unsigned short*>(row)};
    sim_meet_wave(sim::whole_warp, mine.run, &mine);
    __builtin_memcpy(words, mine.words, sizeof words);
}

template <bool IsBf16>
SIM_UNCHECKED inline unsigned pack_pair(float low, float high) {
    if (!IsBf16) return sim::pack_halves(low, high);
    sim::require_level(80);
    const auto narrow = [](float value) {
        const unsigned bits = __float_as_uint(value);
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return narrow(low) | narrow(high) << 16;
}

__forceinline__ unsigned warp_max(unsigned value) {
    for (int mask = 16; mask > 0; mask /= 2) value = max(value, __shfl_xor_sync(0xffffffffu, value, mask));
    return value;
}
__forceinline__ float fast_reciprocal(float value) { return 1.0f / value; }

}  // namespace ptx
