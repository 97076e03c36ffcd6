constexpr int WIDTH = 4, LANES = 1, VECTORS = 1, VECTOR_SIZE = 4, THREADS = 256, OUTER_AXES = 3;
#include "ops/pointwise/fused.cuh"
GYRE_KERNEL(THREADS, 4) gyre_pointwise(const PointwiseParams p) {
const Row row(p);
begin_kernel();
Values t0;
u8* const s0 = row.start(p.operands[0]);
FOR_EACH_VECTOR {
    { const auto vec0 = *(const Vec4<float>*)(s0 + 0); t0[vector][0] = vec0.at[0]; t0[vector][1] = vec0.at[1]; t0[vector][2] = vec0.at[2]; t0[vector][3] = vec0.at[3]; }
}
Values t1;
Values t2;
FOR_EACH_VECTOR {
    FOR_EACH_POINT t1[vector][i] = t0[vector][i] * p.constants[0] + p.constants[1];
    FOR_EACH_POINT t2[vector][i] = element::upcast(1, element::downcast(1, t1[vector][i]));
}
u8* const s1 = row.start(p.operands[1]);
FOR_EACH_VECTOR if (row.in_bounds && row.has_vector(vector)) { *(Vec4<u16>*)(s1 + 0) = {{element::downcast(1, t2[vector][0]), element::downcast(1, t2[vector][1]), element::downcast(1, t2[vector][2]), element::downcast(1, t2[vector][3])}}; }
}
