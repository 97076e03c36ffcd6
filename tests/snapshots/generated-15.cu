constexpr int WIDTH = 3072, LANES = 192, VECTORS = 4, VECTOR_SIZE = 4, THREADS = 192, OUTER_AXES = 1;
#include "ops/pointwise/fused.cuh"
GYRE_KERNEL(THREADS, 4) gyre_pointwise(const PointwiseParams p) {
const Row row(p);
begin_kernel();
Values t0;
u8* const s0 = row.start(p.operands[0]);
FOR_EACH_VECTOR {
    { const auto vec0 = *(const Vec4<float>*)(s0 + row.point(vector) / 4 * 16 + 0); t0[vector][0] = vec0.at[0]; t0[vector][1] = vec0.at[1]; t0[vector][2] = vec0.at[2]; t0[vector][3] = vec0.at[3]; }
}
const float t1 = row.mean<false, 1>(t0);
Values t2;
FOR_EACH_VECTOR {
    FOR_EACH_POINT t2[vector][i] = t0[vector][i] - t1;
}
const float t3 = 1.0f / sqrtf(row.mean<true, 3>(t2) + p.constants[0]);
Values t4;
FOR_EACH_VECTOR {
    FOR_EACH_POINT t4[vector][i] = t2[vector][i] * t3;
}
row.pack<256>(p, t4, 0.0625f);
}
