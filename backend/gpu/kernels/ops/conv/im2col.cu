// im2col: writes a row for each patch of an image.
//
// A CTA transposes a tile through shared memory. Its lanes run along the patches while it reads, since those are
// neighbours in the image, and along the rows while it writes.
#include "formats/elements.cuh"
#include "tile/indexer.cuh"
#include "ops/conv/window.cuh"

constexpr int THREADS = 256, WARPS = THREADS / WARP;
// A tile has this many patches, and this many words of each.
constexpr int SIDE = 64;

struct Im2colParams {
    const u8* x;
    u8* results;
    WindowAxis axes[3];
    Divisor by_taps[3], by_out_sizes[3], by_row_parts;
    // Byte strides of the three spatial axes, the channels and the images.
    i64 strides[5];
    // The first CTA of this launch, and the patches of all the images.
    i64 first, patches;
    // The values in a row, and the tiles or threads that share it.
    int k, row_parts;
    u32 from, to;
    // Whether F32 becomes F16 in rows of whole words. If not, a word of the tile holds one value as F32.
    u32 has_pairs;
    // Whether rows are so short that a thread writes one value instead.
    u32 is_narrow;
};

// A place in the images, or the way from a patch's corner to one of its values.
struct Position {
    i64 offset;
    int at[3];
};

struct Shared {
    u32 words[SIDE][SIDE + 1];
    Position corners[SIDE], taps[2 * SIDE];
};

GYRE_INLINE Position tap_of(const Im2colParams& p, i64 value) {
    Position to = {};
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
        to.at[axis] = p.by_taps[axis].take_digit(value, p.axes[axis].taps) * p.axes[axis].dilation;
        to.offset += to.at[axis] * p.strides[axis];
    }
    to.offset += value * p.strides[3];
    return to;
}

// Its offset is an address.
GYRE_INLINE Position corner_of(const Im2colParams& p, i64 patch) {
    Position to = {reinterpret_cast<i64>(p.x)};
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
        to.at[axis] = p.axes[axis].coordinate(p.by_out_sizes[axis].take_digit(patch, p.axes[axis].out_size), 0);
        to.offset += to.at[axis] * p.strides[axis];
    }
    to.offset += patch * p.strides[4];
    return to;
}

GYRE_INLINE float load(const Im2colParams& p, bool is_f32, const Position& corner, const Position& tap) {
    bool is_inside = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) is_inside &= p.axes[axis].contains(corner.at[axis] + tap.at[axis]);
    return is_inside ? element::load(is_f32 ? element::F32 : element::F16, reinterpret_cast<const u8*>(corner.offset + tap.offset)) : 0.0f;
}

// `PerWord` values go in each word.
template <int PerWord>
GYRE_INLINE void transpose(const Im2colParams& p, Shared& shared, i64 first_patch, int first_value) {
    constexpr int LANE_ITEMS = SIDE / WARP, WARP_ITEMS = SIDE / WARPS;
    const int lane = threadIdx.x % WARP, first_item = threadIdx.x / WARP * WARP_ITEMS;
    const Position corners[LANE_ITEMS] = {shared.corners[lane], shared.corners[lane + WARP]};
    float values[LANE_ITEMS][WARP_ITEMS * PerWord];
#pragma unroll
    for (int i = 0; i < WARP_ITEMS * PerWord; ++i) {
        const Position tap = shared.taps[first_item * PerWord + i];
#pragma unroll
        for (int j = 0; j < LANE_ITEMS; ++j) values[j][i] = load(p, PerWord == 2 || p.from == element::F32, corners[j], tap);
    }
#pragma unroll
    for (int i = 0; i < LANE_ITEMS * WARP_ITEMS; ++i) {
        const float* const own = &values[i / WARP_ITEMS][i % WARP_ITEMS * PerWord];
        const u32 word = PerWord == 2 ? float_to_half(own[0]) | u32(float_to_half(own[PerWord - 1])) << 16 : __float_as_uint(own[0]);
        shared.words[lane + i / WARP_ITEMS * WARP][first_item + i % WARP_ITEMS] = word;
    }
    __syncthreads();
    const bool stores_words = PerWord == 2 || p.to == element::F32;
    const int row_words = p.k / PerWord, first_word = first_value / PerWord + lane, rows = int(min(p.patches - first_patch, i64(SIDE)));
    const int word_bytes = stores_words ? 4 : 2;
    u8* results = p.results + ((first_patch + first_item) * row_words + first_word) * word_bytes;
#pragma unroll 2
    for (int row = first_item; row < min(first_item + WARP_ITEMS, rows); ++row, results += row_words * word_bytes) {
#pragma unroll
        for (int column = 0; column < SIDE; column += WARP) {
            const u32 word = shared.words[row][lane + column];
            if (first_word + column >= row_words) continue;
            if (stores_words) reinterpret_cast<u32*>(results)[column] = word;
            else reinterpret_cast<u16*>(results)[column] = float_to_half(__uint_as_float(word));
        }
    }
}

GYRE_KERNEL(THREADS, 3) gyre_im2col(const Im2colParams p) {
    __shared__ Shared shared;
    if (p.is_narrow) {
        const i64 index = (p.first + blockIdx.x) * THREADS + threadIdx.x;
        i64 patch = index;
        const Position tap = tap_of(p, p.by_row_parts.take_digit(patch, p.row_parts));
        begin_kernel();
        if (patch < p.patches) element::store(p.to, p.results + index * (p.to == element::F32 ? 4 : 2), load(p, p.from == element::F32, corner_of(p, patch), tap));
        return;
    }
    i64 rest = p.first + blockIdx.x;
    const int first_value = p.by_row_parts.take_digit(rest, p.row_parts) * (p.has_pairs ? 2 * SIDE : SIDE);
    // Items past the last patch or the end of a row repeat the last. They are not written.
    if (threadIdx.x < 2 * SIDE) shared.taps[threadIdx.x] = tap_of(p, min(first_value + int(threadIdx.x), p.k - 1));
    else if (threadIdx.x < 3 * SIDE) shared.corners[threadIdx.x % SIDE] = corner_of(p, min(rest * SIDE + threadIdx.x % SIDE, p.patches - 1));
    __syncthreads();
    begin_kernel();
    if (p.has_pairs) transpose<2>(p, shared, rest * SIDE, first_value);
    else transpose<1>(p, shared, rest * SIDE, first_value);
}
