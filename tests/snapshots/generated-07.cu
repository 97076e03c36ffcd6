constexpr int WIDTH = 3840, LANES = 256, VECTORS = 4, VECTOR_SIZE = 4, THREADS = 256, OUTER_AXES = 1;
#include "ops/pointwise/fused.cuh"
GYRE_KERNEL(THREADS, 3) gyre_pointwise(const PointwiseParams p) {
const Row row(p);
begin_kernel();
Values t0;
u8* const s0 = row.start(p.operands[0]);
Values t1;
u8* const s1 = row.start(p.operands[1]);
FOR_EACH_VECTOR {
    { const auto vec0 = *(const Vec4<float>*)(s0 + row.point(vector) / 4 * 16 + 0); t0[vector][0] = vec0.at[0]; t0[vector][1] = vec0.at[1]; t0[vector][2] = vec0.at[2]; t0[vector][3] = vec0.at[3]; }
    { const auto vec0 = *(const Vec4<float>*)(s1 + row.point(vector) / 4 * 16 + 0); t1[vector][0] = vec0.at[0]; t1[vector][1] = vec0.at[1]; t1[vector][2] = vec0.at[2]; t1[vector][3] = vec0.at[3]; }
}
Values t2;
FOR_EACH_VECTOR {
    FOR_EACH_POINT t2[vector][i] = t0[vector][i] + t1[vector][i];
}
u8* const s2 = row.start(p.operands[2]);
FOR_EACH_VECTOR if (row.in_bounds && row.has_vector(vector)) { *(Vec4<float>*)(s2 + row.point(vector) / 4 * 16 + 0) = {{t2[vector][0], t2[vector][1], t2[vector][2], t2[vector][3]}}; }
const float t3 = 1.0f / sqrtf(row.mean<true, 3>(t2) + p.constants[0]);
Values t4;
Values t5;
u8* const s3 = row.start(p.operands[3]);
Values t6;
FOR_EACH_VECTOR {
    FOR_EACH_POINT t4[vector][i] = t2[vector][i] * t3;
    { const auto vec0 = *(const Vec4<float>*)(s3 + row.point(vector) / 4 * 16 + 0); t5[vector][0] = vec0.at[0]; t5[vector][1] = vec0.at[1]; t5[vector][2] = vec0.at[2]; t5[vector][3] = vec0.at[3]; }
    FOR_EACH_POINT t6[vector][i] = t4[vector][i] * t5[vector][i];
}
u8* const s4 = row.start(p.operands[4]);
FOR_EACH_VECTOR if (row.in_bounds && row.has_vector(vector)) { *(Vec4<float>*)(s4 + row.point(vector) / 4 * 16 + 0) = {{t6[vector][0], t6[vector][1], t6[vector][2], t6[vector][3]}}; }
}
