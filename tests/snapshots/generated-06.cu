constexpr int WIDTH = 3840, LANES = 256, VECTORS = 4, VECTOR_SIZE = 4, THREADS = 256, OUTER_AXES = 1;
#include "ops/pointwise/fused.cuh"
GYRE_KERNEL(THREADS, 3) gyre_pointwise(const PointwiseParams p) {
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
Values t5;
u8* const s2 = row.start(p.operands[2]);
Values t6;
Values t7;
FOR_EACH_VECTOR {
    FOR_EACH_POINT t2[vector][i] = t0[vector][i] * t1;
    { const auto vec0 = *(const Vec4<float>*)(s1 + row.point(vector) / 4 * 16 + 0); t3[vector][0] = vec0.at[0]; t3[vector][1] = vec0.at[1]; t3[vector][2] = vec0.at[2]; t3[vector][3] = vec0.at[3]; }
    FOR_EACH_POINT t4[vector][i] = t2[vector][i] * t3[vector][i];
    { const auto vec0 = *(const Vec4<float>*)(s2 + row.point(vector) / 4 * 16 + 0); t5[vector][0] = vec0.at[0]; t5[vector][1] = vec0.at[1]; t5[vector][2] = vec0.at[2]; t5[vector][3] = vec0.at[3]; }
    FOR_EACH_POINT t6[vector][i] = t4[vector][i] * t5[vector][i];
    FOR_EACH_POINT t7[vector][i] = t4[vector][i] + t6[vector][i];
}
row.pack<256>(p, t7, 0.0625f);
}
