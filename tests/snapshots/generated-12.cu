constexpr int WIDTH = 10240, LANES = 320, VECTORS = 8, VECTOR_SIZE = 4, THREADS = 320, OUTER_AXES = 1;
#include "ops/pointwise/fused.cuh"
GYRE_KERNEL(THREADS, 2) gyre_pointwise(const PointwiseParams p) {
const Row row(p);
begin_kernel();
Values t0;
u8* const s0 = row.start(p.operands[0]);
FOR_EACH_VECTOR {
    { const auto vec0 = *(const Vec4<float>*)(s0 + row.point(vector) / 4 * 16 + 0); t0[vector][0] = vec0.at[0]; t0[vector][1] = vec0.at[1]; t0[vector][2] = vec0.at[2]; t0[vector][3] = vec0.at[3]; }
}
Values t1;
FOR_EACH_VECTOR {
    FOR_EACH_POINT t1[vector][i] = t0[vector][i] * p.constants[0] + p.constants[1];
}
row.pack<256>(p, t1, 0.0625f);
}
