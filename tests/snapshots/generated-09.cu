constexpr int WIDTH = 64, LANES = 4, RUNS = 4, RUN = 4, THREADS = 256, OUTER_AXES = 2;
#include "ops/pointwise/fused.cuh"
GYRE_KERNEL(THREADS, 3) gyre_pointwise(const PointwiseParams p) {
const Row row(p);
begin_kernel();
Values t0;
u8* const s0 = row.start(p.streams[0]);
FOR_EACH_RUN {
    { const auto four0 = *(const Four<float>*)(s0 + row.point(run) / 4 * 16 + 0); t0[run][0] = four0.at[0]; t0[run][1] = four0.at[1]; t0[run][2] = four0.at[2]; t0[run][3] = four0.at[3]; }
}
const float t2 = 1.0f / sqrtf(row.mean<true, 2>(t0) + p.constants[0]);
Values t1;
Values t3;
Values t4;
u8* const s1 = row.start(p.streams[1]);
Values t5;
Values t6;
u8* const s2 = row.start(p.streams[2]);
Values t7;
Values t8;
Values t9;
Values t10;
Values t11;
Values t12;
Values t13;
Values t14;
FOR_EACH_RUN {
    { const auto four0 = *(const Four<float>*)(s0 + row.point(run) / 4 * 16 + 0); t1[run][0] = four0.at[0]; t1[run][1] = four0.at[0]; t1[run][2] = four0.at[2]; t1[run][3] = four0.at[2]; }
    FOR_EACH_POINT t3[run][i] = t1[run][i] * t2;
    { const auto four0 = *(const Four<float>*)(s1 + row.point(run) / 4 * 16 + 0); t4[run][0] = four0.at[0]; t4[run][1] = four0.at[0]; t4[run][2] = four0.at[2]; t4[run][3] = four0.at[2]; }
    FOR_EACH_POINT t5[run][i] = t3[run][i] * t4[run][i];
    { const auto four0 = *(const Four<float>*)(s2 + row.point(run) / 4 * 32 + 0); const auto four1 = *(const Four<float>*)(s2 + row.point(run) / 4 * 32 + 16); t6[run][0] = four0.at[0]; t6[run][1] = four0.at[2]; t6[run][2] = four1.at[0]; t6[run][3] = four1.at[2]; }
    FOR_EACH_POINT t7[run][i] = t5[run][i] * t6[run][i];
    { const auto four0 = *(const Four<float>*)(s0 + row.point(run) / 4 * 16 + 0); t8[run][0] = four0.at[1]; t8[run][1] = four0.at[1]; t8[run][2] = four0.at[3]; t8[run][3] = four0.at[3]; }
    FOR_EACH_POINT t9[run][i] = t8[run][i] * t2;
    { const auto four0 = *(const Four<float>*)(s1 + row.point(run) / 4 * 16 + 0); t10[run][0] = four0.at[1]; t10[run][1] = four0.at[1]; t10[run][2] = four0.at[3]; t10[run][3] = four0.at[3]; }
    FOR_EACH_POINT t11[run][i] = t9[run][i] * t10[run][i];
    { const auto four0 = *(const Four<float>*)(s2 + row.point(run) / 4 * 32 + 0); const auto four1 = *(const Four<float>*)(s2 + row.point(run) / 4 * 32 + 16); t12[run][0] = four0.at[1]; t12[run][1] = four0.at[3]; t12[run][2] = four1.at[1]; t12[run][3] = four1.at[3]; }
    FOR_EACH_POINT t13[run][i] = t11[run][i] * t12[run][i];
    FOR_EACH_POINT t14[run][i] = t7[run][i] + t13[run][i];
}
u8* const s3 = row.start(p.streams[3]);
FOR_EACH_RUN if (row.is_real && row.holds(run)) { *(Four<float>*)(s3 + row.point(run) / 4 * 16 + 0) = {{t14[run][0], t14[run][1], t14[run][2], t14[run][3]}}; }
}
