constexpr int WIDTH = 64, LANES = 4, VECTORS = 4, VECTOR_SIZE = 4, THREADS = 256, OUTER_AXES = 2;
#include "ops/pointwise/fused.cuh"
GYRE_KERNEL(THREADS, 3) gyre_pointwise(const PointwiseParams p) {
const Row row(p);
begin_kernel();
Values t0;
u8* const s0 = row.start(p.operands[0]);
FOR_EACH_VECTOR {
    { const auto vec0 = *(const Vec4<float>*)(s0 + row.point(vector) / 4 * 16 + 0); t0[vector][0] = vec0.at[0]; t0[vector][1] = vec0.at[1]; t0[vector][2] = vec0.at[2]; t0[vector][3] = vec0.at[3]; }
}
const float t2 = 1.0f / sqrtf(row.mean<true, 2>(t0) + p.constants[0]);
Values t1;
Values t3;
Values t4;
u8* const s1 = row.start(p.operands[1]);
Values t5;
Values t6;
u8* const s2 = row.start(p.operands[2]);
Values t7;
Values t8;
Values t9;
Values t10;
Values t11;
Values t12;
Values t13;
Values t14;
FOR_EACH_VECTOR {
    { const auto vec0 = *(const Vec4<float>*)(s0 + row.point(vector) / 4 * 16 + 0); t1[vector][0] = vec0.at[0]; t1[vector][1] = vec0.at[0]; t1[vector][2] = vec0.at[2]; t1[vector][3] = vec0.at[2]; }
    FOR_EACH_POINT t3[vector][i] = t1[vector][i] * t2;
    { const auto vec0 = *(const Vec4<float>*)(s1 + row.point(vector) / 4 * 16 + 0); t4[vector][0] = vec0.at[0]; t4[vector][1] = vec0.at[0]; t4[vector][2] = vec0.at[2]; t4[vector][3] = vec0.at[2]; }
    FOR_EACH_POINT t5[vector][i] = t3[vector][i] * t4[vector][i];
    { const auto vec0 = *(const Vec4<float>*)(s2 + row.point(vector) / 4 * 32 + 0); const auto vec1 = *(const Vec4<float>*)(s2 + row.point(vector) / 4 * 32 + 16); t6[vector][0] = vec0.at[0]; t6[vector][1] = vec0.at[2]; t6[vector][2] = vec1.at[0]; t6[vector][3] = vec1.at[2]; }
    FOR_EACH_POINT t7[vector][i] = t5[vector][i] * t6[vector][i];
    { const auto vec0 = *(const Vec4<float>*)(s0 + row.point(vector) / 4 * 16 + 0); t8[vector][0] = vec0.at[1]; t8[vector][1] = vec0.at[1]; t8[vector][2] = vec0.at[3]; t8[vector][3] = vec0.at[3]; }
    FOR_EACH_POINT t9[vector][i] = t8[vector][i] * t2;
    { const auto vec0 = *(const Vec4<float>*)(s1 + row.point(vector) / 4 * 16 + 0); t10[vector][0] = vec0.at[1]; t10[vector][1] = vec0.at[1]; t10[vector][2] = vec0.at[3]; t10[vector][3] = vec0.at[3]; }
    FOR_EACH_POINT t11[vector][i] = t9[vector][i] * t10[vector][i];
    { const auto vec0 = *(const Vec4<float>*)(s2 + row.point(vector) / 4 * 32 + 0); const auto vec1 = *(const Vec4<float>*)(s2 + row.point(vector) / 4 * 32 + 16); t12[vector][0] = vec0.at[1]; t12[vector][1] = vec0.at[3]; t12[vector][2] = vec1.at[1]; t12[vector][3] = vec1.at[3]; }
    FOR_EACH_POINT t13[vector][i] = t11[vector][i] * t12[vector][i];
    FOR_EACH_POINT t14[vector][i] = t7[vector][i] + t13[vector][i];
}
u8* const s3 = row.start(p.operands[3]);
FOR_EACH_VECTOR if (row.in_bounds && row.has_vector(vector)) { *(Vec4<float>*)(s3 + row.point(vector) / 4 * 16 + 0) = {{t14[vector][0], t14[vector][1], t14[vector][2], t14[vector][3]}}; }
}
