constexpr int WIDTH = 4, LANES = 1, VECTORS = 1, VECTOR_SIZE = 4, THREADS = 256, OUTER_AXES = 2;
#include "ops/pointwise/fused.cuh"
GYRE_KERNEL(THREADS, 4) gyre_pointwise(const PointwiseParams p) {
const Row row(p);
begin_kernel();
Values t0;
u8* const s0 = row.start(p.operands[0]);
Values t3;
u8* const s1 = row.start(p.operands[1]);
Values t7;
u8* const s2 = row.start(p.operands[2]);
Values t11;
u8* const s3 = row.start(p.operands[3]);
Values t15;
u8* const s4 = row.start(p.operands[4]);
FOR_EACH_VECTOR {
    { const auto vec0 = *(const Vec4<float>*)(s0 + 0); t0[vector][0] = vec0.at[0]; t0[vector][1] = vec0.at[1]; t0[vector][2] = vec0.at[2]; t0[vector][3] = vec0.at[3]; }
    { const auto vec0 = *(const Vec4<float>*)(s1 + 0); t3[vector][0] = vec0.at[0]; t3[vector][1] = vec0.at[1]; t3[vector][2] = vec0.at[2]; t3[vector][3] = vec0.at[3]; }
    { const auto vec0 = *(const Vec4<float>*)(s2 + 0); t7[vector][0] = vec0.at[0]; t7[vector][1] = vec0.at[1]; t7[vector][2] = vec0.at[2]; t7[vector][3] = vec0.at[3]; }
    { const auto vec0 = *(const Vec4<float>*)(s3 + 0); t11[vector][0] = vec0.at[0]; t11[vector][1] = vec0.at[1]; t11[vector][2] = vec0.at[2]; t11[vector][3] = vec0.at[3]; }
    { const auto vec0 = *(const Vec4<float>*)(s4 + 0); t15[vector][0] = vec0.at[0]; t15[vector][1] = vec0.at[1]; t15[vector][2] = vec0.at[2]; t15[vector][3] = vec0.at[3]; }
}
Values t1;
u8* const s5 = row.start(p.operands[5]);
Values t2;
Values t4;
u8* const s6 = row.start(p.operands[6]);
Values t5;
Values t6;
Values t8;
u8* const s7 = row.start(p.operands[7]);
Values t9;
Values t10;
Values t12;
u8* const s8 = row.start(p.operands[8]);
Values t13;
Values t14;
Values t16;
FOR_EACH_VECTOR {
    { t1[vector][0] = *(const float*)(s5 + 0 * 0); t1[vector][1] = *(const float*)(s5 + 1 * 0); t1[vector][2] = *(const float*)(s5 + 2 * 0); t1[vector][3] = *(const float*)(s5 + 3 * 0); }
    FOR_EACH_POINT t2[vector][i] = t0[vector][i] * t1[vector][i];
    { t4[vector][0] = *(const float*)(s6 + 0 * 0); t4[vector][1] = *(const float*)(s6 + 1 * 0); t4[vector][2] = *(const float*)(s6 + 2 * 0); t4[vector][3] = *(const float*)(s6 + 3 * 0); }
    FOR_EACH_POINT t5[vector][i] = t3[vector][i] * t4[vector][i];
    FOR_EACH_POINT t6[vector][i] = t2[vector][i] + t5[vector][i];
    { t8[vector][0] = *(const float*)(s7 + 0 * 0); t8[vector][1] = *(const float*)(s7 + 1 * 0); t8[vector][2] = *(const float*)(s7 + 2 * 0); t8[vector][3] = *(const float*)(s7 + 3 * 0); }
    FOR_EACH_POINT t9[vector][i] = t7[vector][i] * t8[vector][i];
    FOR_EACH_POINT t10[vector][i] = t6[vector][i] + t9[vector][i];
    { t12[vector][0] = *(const float*)(s8 + 0 * 0); t12[vector][1] = *(const float*)(s8 + 1 * 0); t12[vector][2] = *(const float*)(s8 + 2 * 0); t12[vector][3] = *(const float*)(s8 + 3 * 0); }
    FOR_EACH_POINT t13[vector][i] = t11[vector][i] * t12[vector][i];
    FOR_EACH_POINT t14[vector][i] = t10[vector][i] + t13[vector][i];
    FOR_EACH_POINT t16[vector][i] = t14[vector][i] + t15[vector][i];
}
u8* const s9 = row.start(p.operands[9]);
FOR_EACH_VECTOR if (row.in_bounds && row.has_vector(vector)) { *(Vec4<float>*)(s9 + 0) = {{t16[vector][0], t16[vector][1], t16[vector][2], t16[vector][3]}}; }
}
