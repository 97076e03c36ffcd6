constexpr int WIDTH = 3840, LANES = 256, RUNS = 4, RUN = 4, THREADS = 256, OUTER_AXES = 1;
#include "ops/pointwise/fused.cuh"
GYRE_KERNEL(THREADS, 3) gyre_pointwise(const PointwiseParams p) {
const Row row(p);
begin_kernel();
Values t0;
u8* const s0 = row.start(p.streams[0]);
Values t1;
u8* const s1 = row.start(p.streams[1]);
FOR_EACH_RUN {
    { const auto four0 = *(const Four<float>*)(s0 + row.point(run) / 4 * 16 + 0); t0[run][0] = four0.at[0]; t0[run][1] = four0.at[1]; t0[run][2] = four0.at[2]; t0[run][3] = four0.at[3]; }
    { const auto four0 = *(const Four<float>*)(s1 + row.point(run) / 4 * 16 + 0); t1[run][0] = four0.at[0]; t1[run][1] = four0.at[1]; t1[run][2] = four0.at[2]; t1[run][3] = four0.at[3]; }
}
Values t2;
FOR_EACH_RUN {
    FOR_EACH_POINT t2[run][i] = t0[run][i] + t1[run][i];
}
u8* const s2 = row.start(p.streams[2]);
FOR_EACH_RUN if (row.is_real && row.holds(run)) { *(Four<float>*)(s2 + row.point(run) / 4 * 16 + 0) = {{t2[run][0], t2[run][1], t2[run][2], t2[run][3]}}; }
const float t3 = 1.0f / sqrtf(row.mean<true, 3>(t2) + p.constants[0]);
Values t4;
Values t5;
u8* const s3 = row.start(p.streams[3]);
Values t6;
FOR_EACH_RUN {
    FOR_EACH_POINT t4[run][i] = t2[run][i] * t3;
    { const auto four0 = *(const Four<float>*)(s3 + row.point(run) / 4 * 16 + 0); t5[run][0] = four0.at[0]; t5[run][1] = four0.at[1]; t5[run][2] = four0.at[2]; t5[run][3] = four0.at[3]; }
    FOR_EACH_POINT t6[run][i] = t4[run][i] * t5[run][i];
}
u8* const s4 = row.start(p.streams[4]);
FOR_EACH_RUN if (row.is_real && row.holds(run)) { *(Four<float>*)(s4 + row.point(run) / 4 * 16 + 0) = {{t6[run][0], t6[run][1], t6[run][2], t6[run][3]}}; }
}
