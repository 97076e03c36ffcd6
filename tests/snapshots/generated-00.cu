constexpr int WIDTH = 4, LANES = 1, RUNS = 1, RUN = 4, THREADS = 256, OUTER_AXES = 1;
#include "ops/pointwise/fused.cuh"
GYRE_KERNEL(THREADS, 4) gyre_pointwise(const PointwiseParams p) {
const Row row(p);
begin_kernel();
Values t0;
u8* const s0 = row.start(p.streams[0]);
Values t1;
u8* const s1 = row.start(p.streams[1]);
Values t2;
Values t3;
u8* const s2 = row.start(p.streams[2]);
Values t4;
u8* const s3 = row.start(p.streams[3]);
Values t5;
Values t6;
Values t7;
u8* const s4 = row.start(p.streams[4]);
Values t8;
u8* const s5 = row.start(p.streams[5]);
Values t9;
Values t10;
Values t11;
u8* const s6 = row.start(p.streams[6]);
Values t12;
u8* const s7 = row.start(p.streams[7]);
Values t13;
Values t14;
Values t15;
u8* const s8 = row.start(p.streams[8]);
Values t16;
u8* const s9 = row.start(p.streams[9]);
Values t17;
Values t18;
Values t19;
u8* const s10 = row.start(p.streams[10]);
Values t20;
u8* const s11 = row.start(p.streams[11]);
Values t21;
Values t22;
Values t23;
u8* const s12 = row.start(p.streams[12]);
Values t24;
u8* const s13 = row.start(p.streams[13]);
Values t25;
Values t26;
Values t27;
u8* const s14 = row.start(p.streams[14]);
Values t28;
u8* const s15 = row.start(p.streams[15]);
Values t29;
Values t30;
Values t31;
u8* const s16 = row.start(p.streams[16]);
Values t32;
FOR_EACH_RUN {
    { const auto four0 = *(const Four<float>*)(s0 + 0); t0[run][0] = four0.at[0]; t0[run][1] = four0.at[1]; t0[run][2] = four0.at[2]; t0[run][3] = four0.at[3]; }
    { t1[run][0] = *(const float*)(s1 + 0 * 0); t1[run][1] = *(const float*)(s1 + 1 * 0); t1[run][2] = *(const float*)(s1 + 2 * 0); t1[run][3] = *(const float*)(s1 + 3 * 0); }
    FOR_EACH_POINT t2[run][i] = t0[run][i] * t1[run][i];
    { const auto four0 = *(const Four<float>*)(s2 + 0); t3[run][0] = four0.at[0]; t3[run][1] = four0.at[1]; t3[run][2] = four0.at[2]; t3[run][3] = four0.at[3]; }
    { t4[run][0] = *(const float*)(s3 + 0 * 0); t4[run][1] = *(const float*)(s3 + 1 * 0); t4[run][2] = *(const float*)(s3 + 2 * 0); t4[run][3] = *(const float*)(s3 + 3 * 0); }
    FOR_EACH_POINT t5[run][i] = t3[run][i] * t4[run][i];
    FOR_EACH_POINT t6[run][i] = t2[run][i] + t5[run][i];
    { const auto four0 = *(const Four<float>*)(s4 + 0); t7[run][0] = four0.at[0]; t7[run][1] = four0.at[1]; t7[run][2] = four0.at[2]; t7[run][3] = four0.at[3]; }
    { t8[run][0] = *(const float*)(s5 + 0 * 0); t8[run][1] = *(const float*)(s5 + 1 * 0); t8[run][2] = *(const float*)(s5 + 2 * 0); t8[run][3] = *(const float*)(s5 + 3 * 0); }
    FOR_EACH_POINT t9[run][i] = t7[run][i] * t8[run][i];
    FOR_EACH_POINT t10[run][i] = t6[run][i] + t9[run][i];
    { const auto four0 = *(const Four<float>*)(s6 + 0); t11[run][0] = four0.at[0]; t11[run][1] = four0.at[1]; t11[run][2] = four0.at[2]; t11[run][3] = four0.at[3]; }
    { t12[run][0] = *(const float*)(s7 + 0 * 0); t12[run][1] = *(const float*)(s7 + 1 * 0); t12[run][2] = *(const float*)(s7 + 2 * 0); t12[run][3] = *(const float*)(s7 + 3 * 0); }
    FOR_EACH_POINT t13[run][i] = t11[run][i] * t12[run][i];
    FOR_EACH_POINT t14[run][i] = t10[run][i] + t13[run][i];
    { const auto four0 = *(const Four<float>*)(s8 + 0); t15[run][0] = four0.at[0]; t15[run][1] = four0.at[1]; t15[run][2] = four0.at[2]; t15[run][3] = four0.at[3]; }
    { t16[run][0] = *(const float*)(s9 + 0 * 0); t16[run][1] = *(const float*)(s9 + 1 * 0); t16[run][2] = *(const float*)(s9 + 2 * 0); t16[run][3] = *(const float*)(s9 + 3 * 0); }
    FOR_EACH_POINT t17[run][i] = t15[run][i] * t16[run][i];
    FOR_EACH_POINT t18[run][i] = t14[run][i] + t17[run][i];
    { const auto four0 = *(const Four<float>*)(s10 + 0); t19[run][0] = four0.at[0]; t19[run][1] = four0.at[1]; t19[run][2] = four0.at[2]; t19[run][3] = four0.at[3]; }
    { t20[run][0] = *(const float*)(s11 + 0 * 0); t20[run][1] = *(const float*)(s11 + 1 * 0); t20[run][2] = *(const float*)(s11 + 2 * 0); t20[run][3] = *(const float*)(s11 + 3 * 0); }
    FOR_EACH_POINT t21[run][i] = t19[run][i] * t20[run][i];
    FOR_EACH_POINT t22[run][i] = t18[run][i] + t21[run][i];
    { const auto four0 = *(const Four<float>*)(s12 + 0); t23[run][0] = four0.at[0]; t23[run][1] = four0.at[1]; t23[run][2] = four0.at[2]; t23[run][3] = four0.at[3]; }
    { t24[run][0] = *(const float*)(s13 + 0 * 0); t24[run][1] = *(const float*)(s13 + 1 * 0); t24[run][2] = *(const float*)(s13 + 2 * 0); t24[run][3] = *(const float*)(s13 + 3 * 0); }
    FOR_EACH_POINT t25[run][i] = t23[run][i] * t24[run][i];
    FOR_EACH_POINT t26[run][i] = t22[run][i] + t25[run][i];
    { const auto four0 = *(const Four<float>*)(s14 + 0); t27[run][0] = four0.at[0]; t27[run][1] = four0.at[1]; t27[run][2] = four0.at[2]; t27[run][3] = four0.at[3]; }
    { t28[run][0] = *(const float*)(s15 + 0 * 0); t28[run][1] = *(const float*)(s15 + 1 * 0); t28[run][2] = *(const float*)(s15 + 2 * 0); t28[run][3] = *(const float*)(s15 + 3 * 0); }
    FOR_EACH_POINT t29[run][i] = t27[run][i] * t28[run][i];
    FOR_EACH_POINT t30[run][i] = t26[run][i] + t29[run][i];
    { const auto four0 = *(const Four<float>*)(s16 + 0); t31[run][0] = four0.at[0]; t31[run][1] = four0.at[1]; t31[run][2] = four0.at[2]; t31[run][3] = four0.at[3]; }
    FOR_EACH_POINT t32[run][i] = t30[run][i] + t31[run][i];
}
u8* const s17 = row.start(p.streams[17]);
FOR_EACH_RUN if (row.is_real && row.holds(run)) { *(Four<float>*)(s17 + 0) = {{t32[run][0], t32[run][1], t32[run][2], t32[run][3]}}; }
}
