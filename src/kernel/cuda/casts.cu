// Adjacent numbers as another type.

// Both addresses are aligned to a vector, whose wider side has 16 bytes.
struct CastJob {
    u64 source, target, fault;
    u32 vectors, rest;
};

template <class From, class To> FUNCTION void cast(const CastJob& job) {
    const u32 N = 16 / (sizeof(From) > sizeof(To) ? sizeof(From) : sizeof(To));
    u32 first = blockIdx.x * (LOADS * THREADS) + threadIdx.x;
    i32 left = job.vectors - first;
    auto source = global<const Vector<From, N>>(job.source) + first;
    auto target = global<Vector<To, N>>(job.target) + first;
    bool is_usual = left > (i32)((LOADS - 1) * THREADS);
    if (is_usual) {
        Vector<From, N> held[LOADS];
        for (u32 k = 0; k < LOADS; k++) held[k] = source[k * THREADS];
#pragma unroll
        for (u32 k = 0; k < LOADS; k++) {
            Vector<To, N> result;
            for (u32 n = 0; n < N; n++) is_usual &= convert_usual(held[k].at[n], result.at[n]);
            target[k * THREADS] = result;
        }
        if (is_usual) return;
    }
    // The last vectors, and those with an unusual number, go one number at a time.
#pragma unroll 1
    for (i32 vector = 0; vector < LOADS * THREADS; vector += THREADS) {
        if (vector > left) break;
#pragma unroll 1
        for (u32 n = 0; n < (vector == left ? job.rest : N); n++) {
            if (!convert_any(source[vector].at[n], target[vector].at[n])) refuse(job.fault);
        }
    }
}

#define CAST(From, To) KERNEL cast_##From##_##To(ARGUMENT CastJob job) { cast<From, To>(job); }
EACH_TYPE(CAST, u8)
EACH_TYPE(CAST, i32)
EACH_TYPE(CAST, i64)
EACH_TYPE(CAST, f16)
EACH_TYPE(CAST, bf16)
EACH_TYPE(CAST, f32)
EACH_TYPE(CAST, f64)
