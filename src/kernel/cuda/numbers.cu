// Reading, converting and writing one number. `cast.rs` is the host's twin, and gives the same bits.
//
// `write_ptx.py` joins the files of each module, starting with this one. Each struct that a kernel
// takes has a twin in `arguments.rs`.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define FUNCTION __device__ __forceinline__
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS) void
#define ARGUMENT const __grid_constant__

const u32 THREADS = 256;
const u64 NONE = ~0ull;

template <class T> FUNCTION T& at(u64 address) { return *(T*)address; }

FUNCTION u64 least(u64 a, u64 b) { return a < b ? a : b; }

// Keeps the lowest of the faults that any thread reports.
FUNCTION void report(u64 slot, u64 fault) {
    if (fault < at<volatile u64>(slot)) atomicMin(&at<u64>(slot), fault);
}

// 1, 2, 4 or 8 bytes at any address.
FUNCTION u64 load(u64 address, u32 size) {
    if (address & (size - 1)) {
        u64 bits = 0;
#pragma unroll 1
        for (u32 byte = 0; byte < size; byte++) bits |= (u64)at<u8>(address + byte) << 8 * byte;
        return bits;
    }
    return size == 4   ? at<u32>(address)
           : size == 8 ? at<u64>(address)
           : size == 2 ? at<u16>(address)
                       : at<u8>(address);
}

FUNCTION void store(u64 address, u32 size, u64 bits) {
    if (address & (size - 1)) {
#pragma unroll 1
        for (u32 byte = 0; byte < size; byte++) at<u8>(address + byte) = bits >> 8 * byte;
    } else if (size == 4) {
        at<u32>(address) = bits;
    } else if (size == 8) {
        at<u64>(address) = bits;
    } else if (size == 2) {
        at<u16>(address) = bits;
    } else {
        at<u8>(address) = bits;
    }
}

// RAW bytes are moved as they are. BIT is a packed bool, and ONE a 1 that is stored nowhere.
enum Kind { RAW, BIT, ONE, BOOL, UINT, INT, FLOAT, BFLOAT };

struct Number {
    u32 kind, size;
};

FUNCTION u64 extend_sign(u64 bits, u32 size) {
    u32 unused = 64 - 8 * size;
    return (i64)(bits << unused) >> unused;
}

const u64 SIGN = 1ull << 63, INFINITE = 0x7ffull << 52, QUIET = 1ull << 51;

FUNCTION u64 bits_of(double value) { return __double_as_longlong(value); }

FUNCTION u32 mantissa_bits(Number type) { return type.size == 4 ? 23 : type.kind == FLOAT ? 10 : 7; }

// A float of any width as the bits of a double. The hardware would not keep a NaN's payload.
FUNCTION u64 widen_float(Number type, u64 bits) {
    if (type.size == 8) return bits;
    u32 width = 8 * type.size, mantissa = mantissa_bits(type);
    u32 top = (1u << (width - 1 - mantissa)) - 1, exponent = (u32)bits >> mantissa & top;
    u64 sign = bits >> (width - 1) << 63, fraction = bits & ((1u << mantissa) - 1);
    if (exponent == top) return sign | INFINITE | (fraction ? QUIET : 0) | fraction << (52 - mantissa);
    u64 rebias = 1023 - top / 2;
    if (exponent) return sign | (exponent + rebias) << 52 | fraction << (52 - mantissa);
    if (!fraction) return sign;
    return sign | bits_of((double)(u32)fraction * __longlong_as_double((rebias + 1 - mantissa) << 52));
}

// The nearest float of 16 or 32 bits to a double, with ties to even. False if a finite one overflows.
FUNCTION bool round_float(Number type, u64 wide, u64& bits) {
    u32 width = 8 * type.size, mantissa = mantissa_bits(type);
    u32 top = (1u << (width - 1 - mantissa)) - 1;
    u64 size = wide & ~SIGN, fraction = size & (2 * QUIET - 1), infinite = (u64)top << mantissa;
    bits = wide >> 63 << (width - 1);
    if (size >= INFINITE) {
        bits |= infinite | (fraction ? (fraction | QUIET) >> (52 - mantissa) : 0);
        return true;
    }
    int exponent = (int)(size >> 52) - 1023 + (int)(top / 2);
    u32 lost = least(52 - mantissa + (exponent < 1 ? 1 - exponent : 0), 63);
    u64 whole = fraction | 2 * QUIET;
    u64 rounded = (whole + (1ull << (lost - 1)) - 1 + (whole >> lost & 1)) >> lost;
    rounded += exponent < 1 ? 0 : (u64)(exponent - 1) << mantissa;
    bits |= least(rounded, infinite);
    return rounded < infinite;
}

// False if the value does not fit.
FUNCTION bool convert(Number from, Number to, u64& bits) {
    if (from.kind == RAW) return true;
    bool is_negative;
    u64 size;
    if (from.kind >= FLOAT) {
        bits = widen_float(from, bits);
        if (to.kind >= FLOAT) return to.size == 8 || round_float(to, bits, bits);
        u64 unsigned_bits = bits & ~SIGN;
        // 2^64 and above, which includes infinity and NaN.
        if (unsigned_bits >= (1023ull + 64) << 52) return false;
        size = (u64)__longlong_as_double(unsigned_bits);
        if (bits_of((double)size) != unsigned_bits) return false;
        is_negative = bits >> 63 && size;
    } else {
        bits = from.kind == INT ? extend_sign(bits, from.size) : from.kind == UINT ? bits : bits != 0;
        is_negative = from.kind == INT && bits >> 63;
        size = is_negative ? 0 - bits : bits;
    }
    if (to.kind < FLOAT) {
        bits = is_negative ? 0 - size : size;
        u64 most = to.kind == BOOL ? 1 : NONE >> (64 - 8 * to.size);
        return to.kind == INT ? size <= most / 2 + is_negative : !is_negative && size <= most;
    }
    if (to.size == 4) {
        bits = __float_as_uint((float)size) | (u32)is_negative << 31;
        return true;
    }
    // Setting the last bit that a double keeps, if any is lost, makes the second rounding the only one.
    if (to.size == 2 && size >> 53) size = (size | ((size & 0x7ff) + 0x7ff)) & ~0x7ffull;
    bits = bits_of((double)size) | (u64)is_negative << 63;
    return to.size == 8 || round_float(to, bits, bits);
}
