constexpr int WIDTH = 4, LANES = 1, VECTORS = 1, VECTOR_SIZE = 4, THREADS = 256, OUTER_AXES = 1;
#include "ops/pointwise/fused.cuh"
GYRE_KERNEL(THREADS, 4) gyre_pointwise(const PointwiseParams p) {
const Row row(p);
begin_kernel();
Values t0;
u8* const s0 = row.start(p.operands[0]);
Values t2;
u8* const s1 = row.start(p.operands[1]);
Values t4;
u8* const s2 = row.start(p.operands[2]);
Values t6;
u8* const s3 = row.start(p.operands[3]);
FOR_EACH_VECTOR {
    { const auto vec0 = *(const Vec4<float>*)(s0 + 0); t0[vector][0] = vec0.at[0]; t0[vector][1] = vec0.at[1]; t0[vector][2] = vec0.at[2]; t0[vector][3] = vec0.at[3]; }
    { const auto vec0 = *(const Vec4<float>*)(s1 + 0); t2[vector][0] = vec0.at[0]; t2[vector][1] = vec0.at[1]; t2[vector][2] = vec0.at[2]; t2[vector][3] = vec0.at[3]; }
    { const auto vec0 = *(const Vec4<float>*)(s2 + 0); t4[vector][0] = vec0.at[0]; t4[vector][1] = vec0.at[1]; t4[vector][2] = vec0.at[2]; t4[vector][3] = vec0.at[3]; }
    { const auto vec0 = *(const Vec4<float>*)(s3 + 0); t6[vector][0] = vec0.at[0]; t6[vector][1] = vec0.at[1]; t6[vector][2] = vec0.at[2]; t6[vector][3] = vec0.at[3]; }
}
Values t1;
Values t3;
Values t5;
Values t7;
FOR_EACH_VECTOR {
    FOR_EACH_POINT t1[vector][i] = t0[vector][i] * p.constants[0] + p.constants[1];
    FOR_EACH_POINT t3[vector][i] = t1[vector][i] + t2[vector][i];
    FOR_EACH_POINT t5[vector][i] = t3[vector][i] * t4[vector][i];
    FOR_EACH_POINT t7[vector][i] = t5[vector][i] + t6[vector][i];
}
u8* const s4 = row.start(p.operands[4]);
FOR_EACH_VECTOR if (row.in_bounds && row.has_vector(vector)) { *(Vec4<float>*)(s4 + 0) = {{t7[vector][0], t7[vector][1], t7[vector][2], t7[vector][3]}}; }
}
