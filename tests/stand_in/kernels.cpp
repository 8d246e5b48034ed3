// Runs the kernels' own source on the host, for the stand-in driver.
//
// Each thread of a block is a fibre that runs until its next barrier, so a missing barrier gives wrong
// values. The order of blocks and threads changes from launch to launch. Shared memory starts as
// poison, and each access is checked for its range and alignment.

#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

struct Index {
    unsigned x;
};
static Index threadIdx, blockIdx;
static void __syncthreads();
static unsigned long long checked(unsigned long long address, size_t size, size_t align);

#define __device__ static
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(threads)
#define __grid_constant__
#define __shared__ static __attribute__((section("shared_memory")))
#define CHECKED checked
extern char __start_shared_memory[], __stop_shared_memory[];

template <class To, class From> static To same_bits(From value) {
    To result;
    memcpy(&result, &value, sizeof result);
    return result;
}
#define __double_as_longlong same_bits<long long, double>
#define __longlong_as_double same_bits<double, long long>
#define __float_as_uint same_bits<unsigned, float>
#define __popc __builtin_popcount
#define __umul64hi(a, b) (u64)((unsigned __int128)(a) * (b) >> 64)
template <class T> static void atomicMin(T* slot, T value) { *slot = value < *slot ? value : *slot; }
template <class T> static void atomicMax(T* slot, T value) { *slot = value > *slot ? value : *slot; }
template <class T> static void atomicAdd(T* slot, T value) { *slot += value; }

#include "numbers.cu"
#include "runs.cu"
#include "tensors.cu"
#include "flags.cu"
#include "levels.cu"
#include "columns.cu"

// Memory that the launch may reach, sorted by address.
struct Range {
    u64 address, len, backing;
};

struct Kernel {
    const char* name;
    size_t size;
    void (*run)(const void* argument);
    bool has_barriers;
};

#define ENTRY(name, Argument, has_barriers) \
    {#name, sizeof(Argument), [](const void* bytes) { name(*(const Argument*)bytes); }, has_barriers}

static const Kernel KERNELS[] = {
    ENTRY(copy_strided, Strided, false), ENTRY(transpose, Strided, true),  ENTRY(pack_bits, Strided, false),
    ENTRY(count_bits, Bits, false),      ENTRY(count_flags, Mask, true),   ENTRY(sum_spans, Mask, true),
    ENTRY(unpad, Mask, true),            ENTRY(gather, Gather, false),     ENTRY(join_columns, Matrix, true),
    ENTRY(measure_rows, Ragged, false),  ENTRY(join_rows, Ragged, false),  ENTRY(pad_lists, Ragged, false),
    ENTRY(pad_tensors, Ragged, false),
};

// The driver's lock lets one kernel run at a time.
static const Kernel* kernel;
static const void* argument;
static const Range* ranges;
static size_t range_count;
static bool has_ended[THREADS], has_fibres;

// `setcontext` makes a system call, so it only starts the fibres, and these switch between them.
typedef void* Resumption[5];
static Resumption scheduler, on_refusal, fibres[THREADS];

__attribute__((noinline, noreturn)) static void resume(Resumption to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) static void switch_to(Resumption to, Resumption from) {
    if (!__builtin_setjmp(from)) resume(to);
}

static void refuse(const char* what, u64 address) {
    fprintf(stderr, "stand-in driver: %s in %s, block %u, thread %u (%#llx)\n", what, kernel->name, blockIdx.x,
            threadIdx.x, address);
    has_fibres = false;
    resume(on_refusal);
}

static u64 checked(u64 address, size_t size, size_t align) {
    if (address % align) refuse("a misaligned access", address);
    if (address >= (u64)__start_shared_memory && address + size <= (u64)__stop_shared_memory) return address;
    size_t low = 0, high = range_count;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        (ranges[middle].address <= address ? low : high) = middle;
    }
    if (!range_count || address - ranges[low].address >= ranges[low].len ||
        size > ranges[low].len - (address - ranges[low].address)) {
        refuse("an access outside this context's live memory", address);
    }
    return ranges[low].backing + (address - ranges[low].address);
}

static void __syncthreads() {
    if (!kernel->has_barriers) refuse("a barrier that the list of kernels does not know of", 0);
    switch_to(scheduler, fibres[threadIdx.x]);
}

static void run_threads() {
    for (;;) {
        switch_to(scheduler, fibres[threadIdx.x]);
        kernel->run(argument);
        has_ended[threadIdx.x] = true;
    }
}

__attribute__((noinline)) static void start_fibre() {
    alignas(16) static char stacks[THREADS][32 << 10];
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack = {stacks[threadIdx.x], 0, sizeof *stacks};
    makecontext(&start, run_threads, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&start);
}

// The `index`th of `count`: forwards, backwards, or scattered by a large prime.
static u32 in_order(u32 index, u32 count, u64 order) {
    return order % 3 == 0 ? index : order % 3 == 1 ? count - 1 - index : (index * 2654435761ull + order) % count;
}

static void run_block(u64 order) {
    memset(__start_shared_memory, 0xEE, kernel->has_barriers ? __stop_shared_memory - __start_shared_memory : 0);
    for (u32 thread = 0; thread < THREADS; thread++) {
        threadIdx.x = in_order(thread, THREADS, order);
        has_ended[thread] = !kernel->has_barriers;
        if (!kernel->has_barriers) kernel->run(argument);
    }
    for (bool is_running = kernel->has_barriers; is_running;) {
        is_running = false;
        for (u32 thread = 0; thread < THREADS; thread++) {
            threadIdx.x = in_order(thread, THREADS, order);
            if (has_ended[threadIdx.x]) continue;
            is_running = true;
            switch_to(fibres[threadIdx.x], scheduler);
        }
    }
}

// The kernel's position, if it has this name, takes this many bytes and is made for this many threads.
extern "C" int find_kernel(const char* name, size_t size, unsigned threads) {
    for (const Kernel& it : KERNELS) {
        if (!strcmp(it.name, name) && it.size == size && threads == THREADS) return &it - KERNELS;
    }
    return -1;
}

// False if the kernel did what a GPU would refuse.
extern "C" bool run_kernel(int position, const void* bytes, unsigned blocks, const Range* memory, size_t count) {
    static u64 launches[sizeof KERNELS / sizeof *KERNELS];
    kernel = &KERNELS[position], argument = bytes, ranges = memory, range_count = count;
    if (__builtin_setjmp(on_refusal)) return false;
    for (threadIdx.x = 0; !has_fibres && threadIdx.x < THREADS; threadIdx.x++) start_fibre();
    has_fibres = true;
    u64 order = launches[position]++;
    for (u32 block = 0; block < blocks; block++) {
        blockIdx.x = in_order(block, blocks, order / 3);
        run_block(order);
    }
    return true;
}
