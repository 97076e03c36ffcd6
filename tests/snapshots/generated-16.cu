constexpr int WIDTH = 3072, LANES = 192, RUNS = 4, RUN = 4, THREADS = 192, OUTER_AXES = 1;
#include "ops/pointwise/fused.cuh"
GYRE_KERNEL(THREADS, 4) gyre_pointwise(const PointwiseParams p) {
const Row row(p);
begin_kernel();
Values t0;
u8* const s0 = row.start(p.streams[0]);
FOR_EACH_RUN {
    { const auto four0 = *(const Four<float>*)(s0 + row.point(run) / 4 * 16 + 0); t0[run][0] = four0.at[0]; t0[run][1] = four0.at[1]; t0[run][2] = four0.at[2]; t0[run][3] = four0.at[3]; }
}
const float t1 = row.mean<false, 1>(t0);
Values t2;
FOR_EACH_RUN {
    FOR_EACH_POINT t2[run][i] = t0[run][i] - t1;
}
const float t3 = 1.0f / sqrtf(row.mean<true, 3>(t2) + p.constants[0]);
Values t4;
FOR_EACH_RUN {
    FOR_EACH_POINT t4[run][i] = t2[run][i] * t3;
}
row.pack<256>(p, t4, 0.0625f);
}
