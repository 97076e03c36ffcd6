constexpr int WIDTH = 10240, LANES = 320, RUNS = 8, RUN = 4, THREADS = 320, OUTER_AXES = 1;
#include "ops/pointwise/fused.cuh"
GYRE_KERNEL(THREADS, 2) gyre_pointwise(const PointwiseParams p) {
const Row row(p);
begin_kernel();
Values t0;
u8* const s0 = row.start(p.streams[0]);
Values t1;
u8* const s1 = row.start(p.streams[1]);
Values t2;
Values t3;
FOR_EACH_RUN {
    { const auto four0 = *(const Four<float>*)(s0 + row.point(run) / 4 * 16 + 0); t0[run][0] = four0.at[0]; t0[run][1] = four0.at[1]; t0[run][2] = four0.at[2]; t0[run][3] = four0.at[3]; }
    { const auto four0 = *(const Four<float>*)(s1 + row.point(run) / 4 * 16 + 0); t1[run][0] = four0.at[0]; t1[run][1] = four0.at[1]; t1[run][2] = four0.at[2]; t1[run][3] = four0.at[3]; }
    FOR_EACH_POINT t2[run][i] = activate(9, t0[run][i]) * t1[run][i];
    FOR_EACH_POINT t3[run][i] = t2[run][i] * p.constants[0] + p.constants[1];
}
row.pack<256>(p, t3, 0.0625f);
}
