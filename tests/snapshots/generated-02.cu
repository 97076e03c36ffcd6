constexpr int WIDTH = 4, LANES = 1, VECTORS = 1, VECTOR_SIZE = 4, THREADS = 256, OUTER_AXES = 2;
#include "ops/pointwise/fused.cuh"
GYRE_KERNEL(THREADS, 4) gyre_pointwise(const PointwiseParams p) {
const Row row(p);
begin_kernel();
Values t0;
u8* const s0 = row.start(p.operands[0]);
Values t1;
u8* const s1 = row.start(p.operands[1]);
Values t2;
Values t3;
u8* const s2 = row.start(p.operands[2]);
Values t4;
u8* const s3 = row.start(p.operands[3]);
Values t5;
Values t6;
Values t7;
u8* const s4 = row.start(p.operands[4]);
Values t8;
u8* const s5 = row.start(p.operands[5]);
Values t9;
Values t10;
Values t11;
u8* const s6 = row.start(p.operands[6]);
Values t12;
u8* const s7 = row.start(p.operands[7]);
Values t13;
Values t14;
Values t15;
u8* const s8 = row.start(p.operands[8]);
Values t16;
u8* const s9 = row.start(p.operands[9]);
Values t17;
Values t18;
Values t19;
u8* const s10 = row.start(p.operands[10]);
Values t20;
u8* const s11 = row.start(p.operands[11]);
Values t21;
Values t22;
Values t23;
u8* const s12 = row.start(p.operands[12]);
Values t24;
u8* const s13 = row.start(p.operands[13]);
Values t25;
Values t26;
Values t27;
u8* const s14 = row.start(p.operands[14]);
Values t28;
u8* const s15 = row.start(p.operands[15]);
Values t29;
Values t30;
Values t31;
u8* const s16 = row.start(p.operands[16]);
Values t32;
FOR_EACH_VECTOR {
    { const auto vec0 = *(const Vec4<float>*)(s0 + 0); t0[vector][0] = vec0.at[0]; t0[vector][1] = vec0.at[1]; t0[vector][2] = vec0.at[2]; t0[vector][3] = vec0.at[3]; }
    { t1[vector][0] = *(const float*)(s1 + 0 * 0); t1[vector][1] = *(const float*)(s1 + 1 * 0); t1[vector][2] = *(const float*)(s1 + 2 * 0); t1[vector][3] = *(const float*)(s1 + 3 * 0); }
    FOR_EACH_POINT t2[vector][i] = t0[vector][i] * t1[vector][i];
    { const auto vec0 = *(const Vec4<float>*)(s2 + 0); t3[vector][0] = vec0.at[0]; t3[vector][1] = vec0.at[1]; t3[vector][2] = vec0.at[2]; t3[vector][3] = vec0.at[3]; }
    { t4[vector][0] = *(const float*)(s3 + 0 * 0); t4[vector][1] = *(const float*)(s3 + 1 * 0); t4[vector][2] = *(const float*)(s3 + 2 * 0); t4[vector][3] = *(const float*)(s3 + 3 * 0); }
    FOR_EACH_POINT t5[vector][i] = t3[vector][i] * t4[vector][i];
    FOR_EACH_POINT t6[vector][i] = t2[vector][i] + t5[vector][i];
    { const auto vec0 = *(const Vec4<float>*)(s4 + 0); t7[vector][0] = vec0.at[0]; t7[vector][1] = vec0.at[1]; t7[vector][2] = vec0.at[2]; t7[vector][3] = vec0.at[3]; }
    { t8[vector][0] = *(const float*)(s5 + 0 * 0); t8[vector][1] = *(const float*)(s5 + 1 * 0); t8[vector][2] = *(const float*)(s5 + 2 * 0); t8[vector][3] = *(const float*)(s5 + 3 * 0); }
    FOR_EACH_POINT t9[vector][i] = t7[vector][i] * t8[vector][i];
    FOR_EACH_POINT t10[vector][i] = t6[vector][i] + t9[vector][i];
    { const auto vec0 = *(const Vec4<float>*)(s6 + 0); t11[vector][0] = vec0.at[0]; t11[vector][1] = vec0.at[1]; t11[vector][2] = vec0.at[2]; t11[vector][3] = vec0.at[3]; }
    { t12[vector][0] = *(const float*)(s7 + 0 * 0); t12[vector][1] = *(const float*)(s7 + 1 * 0); t12[vector][2] = *(const float*)(s7 + 2 * 0); t12[vector][3] = *(const float*)(s7 + 3 * 0); }
    FOR_EACH_POINT t13[vector][i] = t11[vector][i] * t12[vector][i];
    FOR_EACH_POINT t14[vector][i] = t10[vector][i] + t13[vector][i];
    { const auto vec0 = *(const Vec4<float>*)(s8 + 0); t15[vector][0] = vec0.at[0]; t15[vector][1] = vec0.at[1]; t15[vector][2] = vec0.at[2]; t15[vector][3] = vec0.at[3]; }
    { t16[vector][0] = *(const float*)(s9 + 0 * 0); t16[vector][1] = *(const float*)(s9 + 1 * 0); t16[vector][2] = *(const float*)(s9 + 2 * 0); t16[vector][3] = *(const float*)(s9 + 3 * 0); }
    FOR_EACH_POINT t17[vector][i] = t15[vector][i] * t16[vector][i];
    FOR_EACH_POINT t18[vector][i] = t14[vector][i] + t17[vector][i];
    { const auto vec0 = *(const Vec4<float>*)(s10 + 0); t19[vector][0] = vec0.at[0]; t19[vector][1] = vec0.at[1]; t19[vector][2] = vec0.at[2]; t19[vector][3] = vec0.at[3]; }
    { t20[vector][0] = *(const float*)(s11 + 0 * 0); t20[vector][1] = *(const float*)(s11 + 1 * 0); t20[vector][2] = *(const float*)(s11 + 2 * 0); t20[vector][3] = *(const float*)(s11 + 3 * 0); }
    FOR_EACH_POINT t21[vector][i] = t19[vector][i] * t20[vector][i];
    FOR_EACH_POINT t22[vector][i] = t18[vector][i] + t21[vector][i];
    { const auto vec0 = *(const Vec4<float>*)(s12 + 0); t23[vector][0] = vec0.at[0]; t23[vector][1] = vec0.at[1]; t23[vector][2] = vec0.at[2]; t23[vector][3] = vec0.at[3]; }
    { t24[vector][0] = *(const float*)(s13 + 0 * 0); t24[vector][1] = *(const float*)(s13 + 1 * 0); t24[vector][2] = *(const float*)(s13 + 2 * 0); t24[vector][3] = *(const float*)(s13 + 3 * 0); }
    FOR_EACH_POINT t25[vector][i] = t23[vector][i] * t24[vector][i];
    FOR_EACH_POINT t26[vector][i] = t22[vector][i] + t25[vector][i];
    { const auto vec0 = *(const Vec4<float>*)(s14 + 0); t27[vector][0] = vec0.at[0]; t27[vector][1] = vec0.at[1]; t27[vector][2] = vec0.at[2]; t27[vector][3] = vec0.at[3]; }
    { t28[vector][0] = *(const float*)(s15 + 0 * 0); t28[vector][1] = *(const float*)(s15 + 1 * 0); t28[vector][2] = *(const float*)(s15 + 2 * 0); t28[vector][3] = *(const float*)(s15 + 3 * 0); }
    FOR_EACH_POINT t29[vector][i] = t27[vector][i] * t28[vector][i];
    FOR_EACH_POINT t30[vector][i] = t26[vector][i] + t29[vector][i];
    { const auto vec0 = *(const Vec4<float>*)(s16 + 0); t31[vector][0] = vec0.at[0]; t31[vector][1] = vec0.at[1]; t31[vector][2] = vec0.at[2]; t31[vector][3] = vec0.at[3]; }
    FOR_EACH_POINT t32[vector][i] = t30[vector][i] + t31[vector][i];
}
u8* const s17 = row.start(p.operands[17]);
FOR_EACH_VECTOR if (row.in_bounds && row.has_vector(vector)) { *(Vec4<float>*)(s17 + 0) = {{t32[vector][0], t32[vector][1], t32[vector][2], t32[vector][3]}}; }
}
