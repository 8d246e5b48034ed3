// Runs the translated PTX, for the stand-in driver.
//
// Each thread of a block is a fibre that runs until its next barrier, so a missing barrier gives wrong
// values. The order of blocks and threads changes from launch to launch. Shared memory starts as
// poison, and each access is checked for its range and alignment.

#include "machine.h"

#include <stdio.h>
#include <ucontext.h>

const u32 THREADS = 256;

static Kernel* kernels[256];
static int kernel_count;

Kernel::Kernel(const char* name, void (*run)(const char*), u64 size, u64 threads, u64 shared)
    : name(name), run(run), size(size), threads(threads), shared(shared), launches(0) {
    kernels[kernel_count++] = this;
}

// Memory that the launch may reach, sorted by address.
struct Range {
    u64 address, len, backing;
};

// Is told of each access to global memory, and with a size of 0 of each block's end.
typedef void (*Watcher)(u32 thread, u32 site, u64 address, u32 size, bool is_store);

// The driver's lock lets one kernel run at a time.
u32 thread, block;
u64 executed;
static Kernel* kernel;
static const char* argument;
static const Range* ranges;
static size_t range_count;
static Watcher watcher;
static bool has_ended[THREADS], has_fibres;
alignas(16) static char shared_memory[48 << 10];

// `setcontext` makes a system call, so it only starts the fibres, and these switch between them.
typedef void* Resumption[5];
static Resumption scheduler, on_refusal, fibres[THREADS];

__attribute__((noinline, noreturn)) static void resume(Resumption to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) static void switch_to(Resumption to, Resumption from) {
    if (!__builtin_setjmp(from)) resume(to);
}

void refuse(const char* what, u64 address) {
    fprintf(stderr, "stand-in driver: %s in %s, block %u, thread %u (%#lx)\n", what, kernel->name, block, thread, address);
    has_fibres = false;
    resume(on_refusal);
}

void* in_global(u64 address, u32 size, u32 site, bool is_store) {
    if (address & (size - 1)) refuse("a misaligned access", address);
    size_t low = 0, high = range_count;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        (ranges[middle].address <= address ? low : high) = middle;
    }
    if (!range_count || address - ranges[low].address >= ranges[low].len ||
        size > ranges[low].len - (address - ranges[low].address)) {
        refuse("an access outside this context's live memory", address);
    }
    if (watcher) watcher(thread, site, address, size, is_store);
    return (void*)(ranges[low].backing + (address - ranges[low].address));
}

void* in_shared(u64 address, u32 size, u32, bool) {
    // These addresses have 32 bits, and a sum may wrap around.
    address = (u32)address;
    if (address & (size - 1) || address + size > kernel->shared) refuse("a stray access to shared memory", address);
    return shared_memory + address;
}

void* in_generic(u64 address, u32 size, u32 site, bool is_store) {
    if (address >> 48 == LOCAL >> 48) return (void*)(address ^ LOCAL);
    return (address >> 32 == SHARED >> 32 ? in_shared : in_global)(address, size, site, is_store);
}

float number_of(u16 half) {
    int exponent = half >> 10 & 31, fraction = half & 1023;
    float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                 : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                                : ldexpf(fraction, -24);
    return half >> 15 ? -size : size;
}

u16 rn_f16(double number) {
    if (number != number) return 0x7fff;
    double size = std::min(fabs(number), 65536.0);
    int exponent = size < 0x1p-14 ? -14 : ilogb(size);
    return (std::signbit(number) << 15) + ((exponent + 14) << 10) + (int)rint(ldexp(size, 10 - exponent));
}

u32 rz_f32(long double number) {
    float near = number;
    return bits_of(fabsl(near) > fabsl(number) ? nextafterf(near, 0) : near);
}

u32 prmt(u32 low, u32 high, u32 choices) {
    u32 bytes = 0;
    for (u32 index = 0; index < 4; index++, choices >>= 4) {
        u8 byte = ((u64)high << 32 | low) >> 8 * (choices & 7);
        bytes |= (u32)(choices & 8 ? (byte >> 7) * 0xff : byte) << 8 * index;
    }
    return bytes;
}

u32 bfi(u32 field, u32 base, u32 start, u32 len) {
    u32 mask = ((1ull << len) - 1) << start;
    return (base & ~mask) | (field << start & mask);
}

void barrier() {
    if (!kernel->shared) refuse("a barrier in a kernel without shared memory", 0);
    switch_to(scheduler, fibres[thread]);
}

static void run_threads() {
    for (;;) {
        switch_to(scheduler, fibres[thread]);
        kernel->run(argument);
        has_ended[thread] = true;
    }
}

__attribute__((noinline)) static void start_fibre() {
    alignas(16) static char stacks[THREADS][32 << 10];
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack = {stacks[thread], 0, sizeof *stacks};
    makecontext(&start, run_threads, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&start);
}

// The `index`th of `count`: forwards, backwards, or scattered by a large prime.
static u32 in_order(u32 index, u32 count, u64 order) {
    return order % 3 == 0 ? index : order % 3 == 1 ? count - 1 - index : (index * 2654435761ull + order) % count;
}

static void run_block(u64 order) {
    memset(shared_memory, 0xEE, kernel->shared);
    for (u32 index = 0; index < THREADS; index++) {
        thread = in_order(index, THREADS, order);
        has_ended[thread] = !kernel->shared;
        if (!kernel->shared) kernel->run(argument);
    }
    for (bool is_running = kernel->shared; is_running;) {
        is_running = false;
        for (u32 index = 0; index < THREADS; index++) {
            thread = in_order(index, THREADS, order);
            if (has_ended[thread]) continue;
            is_running = true;
            switch_to(fibres[thread], scheduler);
        }
    }
    if (watcher) watcher(0, 0, 0, 0, false);
}

// The kernel's position, if it has this name, takes this many bytes and is made for this many threads.
extern "C" int find_kernel(const char* name, size_t size, unsigned threads) {
    for (int it = 0; it < kernel_count; it++) {
        if (!strcmp(kernels[it]->name, name) && kernels[it]->size == size && kernels[it]->threads == threads) return it;
    }
    return -1;
}

// The instructions that its threads executed, or -1 if it did what a GPU would refuse.
extern "C" i64 run_kernel(int position, const char* bytes, unsigned blocks, const Range* memory, size_t count, Watcher watch) {
    kernel = kernels[position], argument = bytes, ranges = memory, range_count = count, watcher = watch, executed = 0;
    if (__builtin_setjmp(on_refusal)) return -1;
    for (thread = 0; !has_fibres && thread < THREADS; thread++) start_fibre();
    has_fibres = true;
    u64 order = kernel->launches++;
    for (u32 index = 0; index < blocks; index++) {
        block = in_order(index, blocks, order / 3);
        run_block(order);
    }
    return executed;
}
