constexpr int WIDTH = 6144, LANES = 384, RUNS = 4, RUN = 4, THREADS = 384, OUTER_AXES = 1;
#include "ops/pointwise/fused.cuh"
GYRE_KERNEL(THREADS, 2) gyre_pointwise(const PointwiseParams p) {
const Row row(p);
begin_kernel();
Values t0;
u8* const s0 = row.start(p.streams[0]);
FOR_EACH_RUN {
    { const auto four0 = *(const Four<float>*)(s0 + row.point(run) / 4 * 16 + 0); t0[run][0] = four0.at[0]; t0[run][1] = four0.at[1]; t0[run][2] = four0.at[2]; t0[run][3] = four0.at[3]; }
}
Values t1;
FOR_EACH_RUN {
    FOR_EACH_POINT t1[run][i] = activate(10, t0[run][i]);
}
row.pack<256>(p, t1, 0.0625f);
}
