// Gathers rows of floats, or of the block formats in FORMATS, as F32. A thread takes four values. An id that names no row gives zeros.
#include "formats/dispatch.cuh"
#include "formats/floats.cuh"

struct GetRowsParams {
    const u8* table;
    RowFormat values;
    // Of the table's rows, planes and volumes.
    i64 strides[3];
    const u8* ids;
    i64 id_strides[2];
    u32* results;
    // Rows in a plane of the table.
    i64 table_rows;
    // Rows of results in all and in a plane, and planes in a volume.
    u32 count;
    u32 rows;
    u32 planes;
    int width;
    // Threads of a CTA that share a row, a power of two. A sampler gathers a vocabulary of rows of one value.
    u32 lanes;
};

constexpr int THREADS = 128;

GYRE_INLINE uint4 decode_vec4(int format, const u8* row, u32 vector) {
    StoredSubBlock stored{};
    SubBlock sub_block{};
    load_sub_block(stored, format, row, vector / SUB_BLOCK_WORDS);
    decode_sub_block(sub_block, format, stored, vector / SUB_BLOCK_WORDS);
    const int word = vector % SUB_BLOCK_WORDS;
    // Masks keep the compiler from indexing the quants, which would put them in memory.
    u32 quants = 0;
#pragma unroll
    for (int i = 0; i < SUB_BLOCK_WORDS; ++i) quants |= sub_block.quants[i] & -u32(word == i);
    const auto value = [&](int i) { return __float_as_uint(sub_block.value(quants, i, word >= SUB_BLOCK_WORDS / 2)); };
    return make_uint4(value(0), value(1), value(2), value(3));
}

GYRE_KERNEL(THREADS, 4) gyre_get_rows(const GetRowsParams p) {
    begin_kernel();
    const int vector = blockIdx.x * THREADS + threadIdx.x % p.lanes;
    const u32 block_rows = THREADS / p.lanes;
    if (4 * vector >= p.width) return;
    for (u32 index = blockIdx.y * block_rows + threadIdx.x / p.lanes; index < p.count; index += gridDim.y * block_rows) {
        const u32 row = index % p.rows, plane = index / p.rows % p.planes, volume = index / p.rows / p.planes;
        const int id = reinterpret_cast<const int*>(p.ids + plane * p.id_strides[0] + volume * p.id_strides[1])[row];
        uint4 bits = make_uint4(0, 0, 0, 0);
        if (id >= 0 && id < p.table_rows) {
            const u8* const source = p.table + id * p.strides[0] + plane * p.strides[1] + volume * p.strides[2];
            const int format = p.values.format;
            bits = p.values.has_blocks<true>() ? decode_vec4(format, source, vector) : widen_vec4<true>(format, p.values.vec4<true>(source, vector, p.width));
        }
        u32 words[4];
        set_words(words, bits);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (4 * vector + i < p.width) p.results[i64(index) * p.width + 4 * vector + i] = words[i];
        }
    }
}
