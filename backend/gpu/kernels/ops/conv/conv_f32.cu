// Convolution as an implicit GEMM in F32, for any card and any weight type. Patches are gathered into shared memory.
//
// A tile's rows are filters, and its columns are pixels.
#include "tile/outer_tile.cuh"
#include "ops/conv/operands.cuh"
#include "ops/conv/window.cuh"

struct ConvF32Params {
    ConvOperand weights, x;
    // May be null.
    const float* bias;
    ConvResults results;
    // The first tile of this launch, and the pixels of all the images.
    i64 first, pixels;
    WindowAxis axes[3];
    int channels, filters;
};

// Where one step of K reads. Each thread works one out for all, which spares the loop any division.
struct alignas(16) Step {
    i64 weight_offset, x_offset;
    // From the window's corner.
    int x, y, z;
    int exists;
};

struct Pixel {
    i64 image, line;
    int x;

    GYRE_INLINE Pixel(const ConvF32Params& p, i64 index) {
        const i64 lines = i64(p.axes[1].out_size) * p.axes[2].out_size, all_lines = index / p.axes[0].out_size;
        x = int(index - all_lines * p.axes[0].out_size), image = all_lines / lines, line = all_lines - image * lines;
    }
};

GYRE_KERNEL(OUTER_THREADS, 2) gyre_conv_f32(const ConvF32Params p) {
    __shared__ OuterTile tile;
    __shared__ Step steps[OUTER_THREADS];
    begin_kernel();
    const int filter_tiles = divide_up(p.filters, OUTER_SIDE), k_size = p.axes[0].taps * p.axes[1].taps * p.axes[2].taps * p.channels;
    const i64 tile_index = p.first + blockIdx.x, first_pixel = tile_index / filter_tiles * OUTER_SIDE;
    const int first_filter = tile_index % filter_tiles * OUTER_SIDE;

    // For each K tile, a thread loads four values of one patch and four weights of one filter.
    const int own_pixel = threadIdx.x % OUTER_SIDE, patch_step = threadIdx.x / OUTER_SIDE * OUTER_LOADS;
    const int own_filter = threadIdx.x / OUTER_LOADS, weight_step = threadIdx.x % OUTER_LOADS;
    const Pixel pixel(p, min(first_pixel + own_pixel, p.pixels - 1));
    const int left = p.axes[0].coordinate(pixel.x, 0), top = p.axes[1].coordinate(pixel.line % p.axes[1].out_size, 0);
    const int front = p.axes[2].coordinate(pixel.line / p.axes[1].out_size, 0);
    const u8* const corner = p.x.data + pixel.image * p.x.item_stride + p.x.offset(left, top, front, 0);
    const ConvItem filter = p.weights.item(min(first_filter + own_filter, p.filters - 1));
    const bool is_f32 = p.weights.dtype == element::F32;

    float acc[4][4] = {}, values[OUTER_LOADS];
    u32 weights[OUTER_LOADS];
    tile.multiply(
        acc, k_size,
        [&](int start) {
            if (start % OUTER_THREADS == 0) {
                const u32 k = start + threadIdx.x, line = k / p.axes[0].taps, plane = line / p.axes[1].taps;
                const int x = k % p.axes[0].taps, y = line % p.axes[1].taps, z = plane % p.axes[2].taps, channel = plane / p.axes[2].taps;
                const int dx = x * p.axes[0].dilation, dy = y * p.axes[1].dilation, dz = z * p.axes[2].dilation;
                steps[threadIdx.x] = {p.weights.offset(x, y, z, channel), p.x.offset(dx, dy, dz, channel), dx, dy, dz, k < k_size};
                __syncthreads();
            }
#pragma unroll
            for (int i = 0; i < OUTER_LOADS; ++i) {
                const Step at = steps[start % OUTER_THREADS + patch_step + i];
                const bool is_inside = at.exists & p.axes[0].contains(left + at.x) & p.axes[1].contains(top + at.y) & p.axes[2].contains(front + at.z);
                values[i] = is_inside ? *reinterpret_cast<const float*>(corner + at.x_offset) : 0.0f;
                const Step tap = steps[start % OUTER_THREADS + weight_step + OUTER_LOADS * i];
                const u8* const weight = filter.data + tap.weight_offset;
                weights[i] = 0;
                if (tap.exists && filter.has(tap.x, tap.y)) weights[i] = is_f32 ? *reinterpret_cast<const u32*>(weight) : *reinterpret_cast<const u16*>(weight);
            }
        },
        [&] {
#pragma unroll
            for (int i = 0; i < OUTER_LOADS; ++i) {
                tile.set_column(patch_step + i, own_pixel, values[i]);
                tile.set_row(weight_step + OUTER_LOADS * i, own_filter, is_f32 ? __uint_as_float(weights[i]) : half_to_float(u16(weights[i])));
            }
        });

#pragma unroll
    for (int c = 0; c < 4; ++c) {
        if (first_pixel + OuterTile::column(c) >= p.pixels) break;
        const Pixel at(p, first_pixel + OuterTile::column(c));
#pragma unroll
        for (int r = 0; r < 4; ++r) {
            const int row = first_filter + OuterTile::row(r);
            if (row < p.filters) p.results.of(at.image * p.filters + row).store(at.x, at.line, acc[r][c] + (p.bias ? p.bias[row] : 0.0f));
        }
    }
}
