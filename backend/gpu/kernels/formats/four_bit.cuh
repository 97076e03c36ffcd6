// The four-bit weights of an INT8 layer, bit for bit as `gyre_ops::four_bit` defines them.
#pragma once
#include "arch/lookup.cuh"
#include "formats/elements.cuh"

// Both are null for nibbles in two's complement.
struct Codebook {
    const float* entries;
    // One for each group of 16 weights.
    const u8* relative_scales;

    GYRE_INLINE u32 relative_scale(i64 group) const { return entries ? relative_scales[group] : 0; }
};

// The 16 levels for each value of a relative scale, in shared memory. Looking them up takes a fraction of the instructions
// that computing them for each group would.
struct LevelTable {
    static constexpr int SCALES = 256;
    uint4 levels[SCALES];

    // All the CTA's `Threads` threads call it. It is a barrier.
    template <int Threads>
    GYRE_INLINE void fill(const Codebook& codebook) {
        if (codebook.entries) {
#pragma unroll 1
            for (int scale = threadIdx.x; scale < SCALES; scale += Threads) levels[scale] = scaled(codebook.entries, element::upcast_fp8(element::F8_E4M3, u8(scale)));
        } else if (threadIdx.x == 0) {
            levels[0] = make_uint4(0x03020100u, 0x07060504u, 0xfbfaf9f8u, 0xfffefdfcu);
        }
        __syncthreads();
    }

    // A group's weights as INT8.
    GYRE_INLINE uint4 expand(uint2 nibbles, u32 relative_scale) const {
        const uint4 table = levels[relative_scale];
        const auto look_up = [&](u32 word, int shift) {
            const u32 places = (word & 0x77777777u) >> shift, sides = mask_and_merge(word >> 1, 0x44444444u, 0x32103210u) >> shift;
            return pick_bytes(pick_bytes(table.x, table.y, places), pick_bytes(table.z, table.w, places), sides);
        };
        return make_uint4(look_up(nibbles.x, 0), look_up(nibbles.x, 16), look_up(nibbles.y, 0), look_up(nibbles.y, 16));
    }

    static GYRE_INLINE uint4 scaled(const float* entries, float scale) {
        u32 words[4] = {};
#pragma unroll
        for (int i = 0; i < 16; ++i) {
            const float product = entries[i] * scale;
            // Adding 1.5 * 2^23 rounds ties to even and leaves the integer in the low bits.
            const u32 bits = __float_as_uint(fminf(fmaxf(product, -127.0f), 127.0f) + 12582912.0f);
            words[i / 4] |= (product != product ? 0 : bits & 0xff) << i % 4 * 8;
        }
        return make_uint4(words[0], words[1], words[2], words[3]);
    }
};
