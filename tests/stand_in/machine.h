// What the PTX needs of a GPU, once `translate.py` has made C++ of it.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t i8;
typedef int16_t i16;
typedef int32_t i32;
typedef int64_t i64;

#pragma GCC visibility push(hidden)

// Making one enters it in a list. It takes `size` bytes, and has barriers only if it has `shared` ones.
struct Kernel {
    const char* name;
    void (*run)(const char* argument);
    u64 size, threads, shared, launches;

    Kernel(const char* name, void (*run)(const char*), u64 size, u64 threads, u64 shared);
};

extern u32 thread, block;
extern u64 executed;

void barrier();
[[noreturn]] void refuse(const char* what, u64 address);

// A generic address tells its space by these bits.
const u64 LOCAL = 1ull << 62, SHARED = 1ull << 61;

// Where the bytes of an access really are. A `site` is one instruction.
void* in_global(u64 address, u32 size, u32 site, bool is_store);
void* in_shared(u64 address, u32 size, u32 site, bool is_store);
void* in_generic(u64 address, u32 size, u32 site, bool is_store);
inline void* in_local(u64 address, u32, u32, bool) { return (void*)address; }
inline void* in_param(u64 address, u32, u32, bool) { return (void*)address; }

template <class To, class From> To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

float number_of(u16 half);
inline float number_of(u32 bits) { return same_bits<float>(bits); }
inline double number_of(u64 bits) { return same_bits<double>(bits); }

// As on a GPU, a NaN that is computed has lost its sign and its payload.
inline u32 bits_of(float number) { return number != number ? 0x7fffffff : same_bits<u32>(number); }
inline u64 bits_of(double number) { return number != number ? 0xfff8ull << 48 : same_bits<u64>(number); }

// Rounding to the nearest, and towards 0.
u16 rn_f16(double number);
template <class T> u32 rn_f32(T number) { return bits_of((float)number); }
template <class T> u64 rn_f64(T number) { return bits_of((double)number); }
u32 rz_f32(long double number);

template <class To> To truncated(double number) {
    const To least = std::numeric_limits<To>::min(), most = std::numeric_limits<To>::max();
    return number != number ? 0 : number <= least ? least : number >= most ? most : (To)number;
}

template <class T> T nonzero(T divisor) {
    if (!divisor) refuse("a division by 0", 0);
    return divisor;
}

u32 prmt(u32 low, u32 high, u32 choices);
u32 bfi(u32 field, u32 base, u32 start, u32 len);

#pragma GCC visibility pop
