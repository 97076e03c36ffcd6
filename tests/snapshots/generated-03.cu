constexpr int WIDTH = 4, LANES = 1, RUNS = 1, RUN = 4, THREADS = 256, OUTER_AXES = 1;
#include "ops/pointwise/fused.cuh"
GYRE_KERNEL(THREADS, 4) gyre_pointwise(const PointwiseParams p) {
const Row row(p);
begin_kernel();
Values t0;
u8* const s0 = row.start(p.streams[0]);
Values t3;
u8* const s1 = row.start(p.streams[1]);
Values t7;
u8* const s2 = row.start(p.streams[2]);
Values t11;
u8* const s3 = row.start(p.streams[3]);
Values t15;
u8* const s4 = row.start(p.streams[4]);
FOR_EACH_RUN {
    { const auto four0 = *(const Four<float>*)(s0 + 0); t0[run][0] = four0.at[0]; t0[run][1] = four0.at[1]; t0[run][2] = four0.at[2]; t0[run][3] = four0.at[3]; }
    { const auto four0 = *(const Four<float>*)(s1 + 0); t3[run][0] = four0.at[0]; t3[run][1] = four0.at[1]; t3[run][2] = four0.at[2]; t3[run][3] = four0.at[3]; }
    { const auto four0 = *(const Four<float>*)(s2 + 0); t7[run][0] = four0.at[0]; t7[run][1] = four0.at[1]; t7[run][2] = four0.at[2]; t7[run][3] = four0.at[3]; }
    { const auto four0 = *(const Four<float>*)(s3 + 0); t11[run][0] = four0.at[0]; t11[run][1] = four0.at[1]; t11[run][2] = four0.at[2]; t11[run][3] = four0.at[3]; }
    { const auto four0 = *(const Four<float>*)(s4 + 0); t15[run][0] = four0.at[0]; t15[run][1] = four0.at[1]; t15[run][2] = four0.at[2]; t15[run][3] = four0.at[3]; }
}
Values t1;
u8* const s5 = row.start(p.streams[5]);
Values t2;
Values t4;
u8* const s6 = row.start(p.streams[6]);
Values t5;
Values t6;
Values t8;
u8* const s7 = row.start(p.streams[7]);
Values t9;
Values t10;
Values t12;
u8* const s8 = row.start(p.streams[8]);
Values t13;
Values t14;
Values t16;
FOR_EACH_RUN {
    { t1[run][0] = *(const float*)(s5 + 0 * 0); t1[run][1] = *(const float*)(s5 + 1 * 0); t1[run][2] = *(const float*)(s5 + 2 * 0); t1[run][3] = *(const float*)(s5 + 3 * 0); }
    FOR_EACH_POINT t2[run][i] = t0[run][i] * t1[run][i];
    { t4[run][0] = *(const float*)(s6 + 0 * 0); t4[run][1] = *(const float*)(s6 + 1 * 0); t4[run][2] = *(const float*)(s6 + 2 * 0); t4[run][3] = *(const float*)(s6 + 3 * 0); }
    FOR_EACH_POINT t5[run][i] = t3[run][i] * t4[run][i];
    FOR_EACH_POINT t6[run][i] = t2[run][i] + t5[run][i];
    { t8[run][0] = *(const float*)(s7 + 0 * 0); t8[run][1] = *(const float*)(s7 + 1 * 0); t8[run][2] = *(const float*)(s7 + 2 * 0); t8[run][3] = *(const float*)(s7 + 3 * 0); }
    FOR_EACH_POINT t9[run][i] = t7[run][i] * t8[run][i];
    FOR_EACH_POINT t10[run][i] = t6[run][i] + t9[run][i];
    { t12[run][0] = *(const float*)(s8 + 0 * 0); t12[run][1] = *(const float*)(s8 + 1 * 0); t12[run][2] = *(const float*)(s8 + 2 * 0); t12[run][3] = *(const float*)(s8 + 3 * 0); }
    FOR_EACH_POINT t13[run][i] = t11[run][i] * t12[run][i];
    FOR_EACH_POINT t14[run][i] = t10[run][i] + t13[run][i];
    FOR_EACH_POINT t16[run][i] = t14[run][i] + t15[run][i];
}
u8* const s9 = row.start(p.streams[9]);
FOR_EACH_RUN if (row.is_real && row.holds(run)) { *(Four<float>*)(s9 + 0) = {{t16[run][0], t16[run][1], t16[run][2], t16[run][3]}}; }
}
