constexpr int WIDTH = 3840, LANES = 256, RUNS = 4, RUN = 4, THREADS = 256, OUTER_AXES = 1;
#include "ops/pointwise/fused.cuh"
GYRE_KERNEL(THREADS, 3) gyre_pointwise(const PointwiseParams p) {
const Row row(p);
begin_kernel();
Values t0;
u8* const s0 = row.start(p.streams[0]);
Values t7;
u8* const s1 = row.start(p.streams[1]);
FOR_EACH_RUN {
    { const auto four0 = *(const Four<float>*)(s0 + row.point(run) / 4 * 16 + 0); t0[run][0] = four0.at[0]; t0[run][1] = four0.at[1]; t0[run][2] = four0.at[2]; t0[run][3] = four0.at[3]; }
    { const auto four0 = *(const Four<float>*)(s1 + row.point(run) / 4 * 16 + 0); t7[run][0] = four0.at[0]; t7[run][1] = four0.at[1]; t7[run][2] = four0.at[2]; t7[run][3] = four0.at[3]; }
}
const float t1 = 1.0f / sqrtf(row.mean<true, 1>(t0) + p.constants[0]);
Values t2;
Values t3;
u8* const s2 = row.start(p.streams[2]);
Values t4;
Values t5;
u8* const s3 = row.start(p.streams[3]);
Values t6;
Values t8;
FOR_EACH_RUN {
    FOR_EACH_POINT t2[run][i] = t0[run][i] * t1;
    { const auto four0 = *(const Four<float>*)(s2 + row.point(run) / 4 * 16 + 0); t3[run][0] = four0.at[0]; t3[run][1] = four0.at[1]; t3[run][2] = four0.at[2]; t3[run][3] = four0.at[3]; }
    FOR_EACH_POINT t4[run][i] = t2[run][i] * t3[run][i];
    { const auto four0 = *(const Four<float>*)(s3 + row.point(run) / 4 * 16 + 0); t5[run][0] = four0.at[0]; t5[run][1] = four0.at[1]; t5[run][2] = four0.at[2]; t5[run][3] = four0.at[3]; }
    FOR_EACH_POINT t6[run][i] = t4[run][i] * t5[run][i];
    FOR_EACH_POINT t8[run][i] = t6[run][i] + t7[run][i];
}
u8* const s4 = row.start(p.streams[4]);
FOR_EACH_RUN if (row.is_real && row.holds(run)) { *(Four<float>*)(s4 + row.point(run) / 4 * 16 + 0) = {{t8[run][0], t8[run][1], t8[run][2], t8[run][3]}}; }
}
