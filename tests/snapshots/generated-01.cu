constexpr int WIDTH = 2048, LANES = 128, VECTORS = 4, VECTOR_SIZE = 4, THREADS = 128, OUTER_AXES = 1;
#include "ops/pointwise/fused.cuh"
GYRE_KERNEL(THREADS, 6) gyre_pointwise(const PointwiseParams p) {
const Row row(p);
begin_kernel();
Values t0;
u8* const s0 = row.start(p.operands[0]);
FOR_EACH_VECTOR {
    { const auto vec0 = *(const Vec4<float>*)(s0 + row.point(vector) / 4 * 16 + 0); t0[vector][0] = vec0.at[0]; t0[vector][1] = vec0.at[1]; t0[vector][2] = vec0.at[2]; t0[vector][3] = vec0.at[3]; }
}
const float t1 = 1.0f / sqrtf(row.mean<true, 1>(t0) + p.constants[0]);
Values t2;
Values t3;
u8* const s1 = row.start(p.operands[1]);
Values t4;
FOR_EACH_VECTOR {
    FOR_EACH_POINT t2[vector][i] = t0[vector][i] * t1;
    { const auto vec0 = *(const Vec4<float>*)(s1 + row.point(vector) / 4 * 16 + 0); t3[vector][0] = vec0.at[0]; t3[vector][1] = vec0.at[1]; t3[vector][2] = vec0.at[2]; t3[vector][3] = vec0.at[3]; }
    FOR_EACH_POINT t4[vector][i] = t2[vector][i] * t3[vector][i];
}
u8* const s2 = row.start(p.operands[2]);
FOR_EACH_VECTOR if (row.in_bounds && row.has_vector(vector)) { *(Vec4<float>*)(s2 + row.point(vector) / 4 * 16 + 0) = {{t4[vector][0], t4[vector][1], t4[vector][2], t4[vector][3]}}; }
}
