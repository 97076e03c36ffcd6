constexpr int WIDTH = 4, LANES = 1, RUNS = 1, RUN = 4, THREADS = 256, OUTER_AXES = 3;
#include "ops/pointwise/fused.cuh"
GYRE_KERNEL(THREADS, 4) gyre_pointwise(const PointwiseParams p) {
const Row row(p);
begin_kernel();
Values t0;
u8* const s0 = row.start(p.streams[0]);
FOR_EACH_RUN {
    { const auto four0 = *(const Four<float>*)(s0 + 0); t0[run][0] = four0.at[0]; t0[run][1] = four0.at[1]; t0[run][2] = four0.at[2]; t0[run][3] = four0.at[3]; }
}
Values t1;
Values t2;
FOR_EACH_RUN {
    FOR_EACH_POINT t1[run][i] = t0[run][i] * p.constants[0] + p.constants[1];
    FOR_EACH_POINT t2[run][i] = element::widen(1, element::narrow(1, t1[run][i]));
}
u8* const s1 = row.start(p.streams[1]);
FOR_EACH_RUN if (row.is_real && row.holds(run)) { *(Four<u16>*)(s1 + 0) = {{element::narrow(1, t2[run][0]), element::narrow(1, t2[run][1]), element::narrow(1, t2[run][2]), element::narrow(1, t2[run][3])}}; }
}
