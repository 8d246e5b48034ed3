// What the typed kernels share. Each is compiled for its element types, and takes all that it needs by value.
//
// None says where a fault is. It writes 0 to the job's `fault`, and the general kernels then find the row.

// Tells the compiler which memory this is, which spares a look-up for each access.
template <class T> FUNCTION T* global(u64 address) {
    __builtin_assume(__isGlobal((T*)address));
    return (T*)address;
}

FUNCTION void refuse(u64 fault) { *global<u64>(fault) = 0; }

// Divides a number below 2^31, for three instructions.
struct Divisor {
    u32 factor, shift;
};

FUNCTION u32 divide(u32 number, Divisor by) { return (__umulhi(number, by.factor) + number) >> by.shift; }

typedef int i32;
typedef float f32;
typedef double f64;
struct f16 {
    u16 bits;
};
struct bf16 {
    u16 bits;
};

// A float's format: its bits, and the least number that overflows it.
template <class B, u32 M> struct Floating {
    typedef B Bits;
    static const u32 MANTISSA = M;
};
template <class T> struct Format : Floating<T, 0> {};
template <> struct Format<f16> : Floating<u16, 10> { static constexpr f64 TOO_LARGE = 65520; };
template <> struct Format<bf16> : Floating<u16, 7> { static constexpr f64 TOO_LARGE = 0x1.ffp127; };
template <> struct Format<f32> : Floating<u32, 23> { static constexpr f64 TOO_LARGE = 0x1.ffffffp127; };
template <> struct Format<f64> : Floating<u64, 52> {};

template <class T> const bool IS_FLOAT = Format<T>::MANTISSA > 0;
template <class A, class B> const bool IS_SAME = false;
template <class A> const bool IS_SAME<A, A> = true;

template <class To, class From> FUNCTION To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// The same number in a type that the hardware computes with.
template <class T> FUNCTION T native(T number) { return number; }
FUNCTION i32 native(u8 number) { return number; }
FUNCTION f32 native(bf16 number) { return __uint_as_float((u32)number.bits << 16); }
FUNCTION f32 native(f16 number) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(number.bits));
    return wide;
}

// Rounds towards 0, and sets the last bit if any is lost. A second rounding is then the only one.
template <class T> FUNCTION u32 sticky_float(T number) {
    if constexpr (IS_SAME<T, f32>) {
        return __float_as_uint(number);
    } else if constexpr (IS_SAME<T, f64>) {
        f32 near = __double2float_rz(number);
        return __float_as_uint(near) | (near != number);
    } else if constexpr (IS_SAME<T, i32>) {
        f32 near = __int2float_rz(number);
        return __float_as_uint(near) | (__float2int_rz(near) != number);
    } else {
        f32 near = __ll2float_rz(number);
        return __float_as_uint(near) | (__float2ll_rz(near) != number);
    }
}

template <class To, class T> FUNCTION To nearest(T number) {
    To to;
    if constexpr (IS_SAME<To, bf16>) {
        // The hardware has this only from sm_80 on.
        u32 bits = sticky_float(number);
        to.bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    } else if constexpr (IS_SAME<To, f16> && IS_SAME<T, f64>) {
        asm("cvt.rn.f16.f64 %0, %1;" : "=h"(to.bits) : "d"(number));
    } else if constexpr (IS_SAME<To, f16>) {
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"((f32)number));
    } else {
        to = (To)number;
    }
    return to;
}

// Converts with the hardware. False if the number does not fit, or is infinite or NaN.
template <class From, class To> FUNCTION bool convert_usual(From from, To& to) {
    auto number = native(from);
    typedef decltype(number) Native;
    if constexpr (IS_SAME<From, To>) {
        to = from;
        return true;
    } else if constexpr (!IS_FLOAT<To> && !IS_FLOAT<From>) {
        to = (To)number;
        return (i64)to == (i64)number;
    } else if constexpr (!IS_FLOAT<To>) {
        if constexpr (IS_SAME<Native, f64>) to = sizeof to == 8 ? __double2ll_rz(number) : __double2int_rz(number);
        else to = sizeof to == 8 ? __float2ll_rz(number) : __float2int_rz(number);
        // The first number that is too large becomes the largest integer, which rounds back to it.
        bool may_round = sizeof to >= sizeof number;
        return ((Native)to == number) & (!may_round || number < (Native)(1ull << (8 * sizeof to - 1)));
    } else {
        to = nearest<To>(number);
        if constexpr (!IS_FLOAT<From>) return IS_SAME<From, u8> || !IS_SAME<To, f16> || fabsf((f32)number) < 65520;
        else if constexpr (IS_SAME<To, f64> || (IS_SAME<To, f32> && IS_SAME<Native, f32>)) return number == number;
        else return fabs(number) < (Native)Format<To>::TOO_LARGE;
    }
}

// False if the number does not fit. The hardware would lose a NaN's payload.
template <class From, class To> FUNCTION bool convert_any(From from, To& to) {
    if (convert_usual(from, to)) return true;
    if constexpr (IS_FLOAT<From> && IS_FLOAT<To>) {
        const u32 from_mantissa = Format<From>::MANTISSA, to_mantissa = Format<To>::MANTISSA;
        const u64 from_sign = 1ull << (8 * sizeof from - 1), to_sign = 1ull << (8 * sizeof to - 1);
        u64 bits = same_bits<typename Format<From>::Bits>(from), fraction = bits << (64 - from_mantissa);
        u64 payload = fraction ? (fraction | SIGN) >> (64 - to_mantissa) : 0;
        u64 special = (bits & from_sign ? to_sign : 0) | (to_sign - (1ull << to_mantissa)) | payload;
        to = same_bits<To>((typename Format<To>::Bits)special);
        return (bits & (from_sign - 1)) >= from_sign - (1ull << from_mantissa);
    } else {
        return false;
    }
}

// In the order of `GpuType`.
#define EACH_TYPE(DO, with) DO(u8, with) DO(i32, with) DO(i64, with) DO(f16, with) DO(bf16, with) DO(f32, with) DO(f64, with)

template <class T, u32 N> struct alignas(sizeof(T) * N) Vector {
    T at[N];
};

// The loads that each thread has in flight.
const u32 LOADS = 4;
