// Copying evenly spaced elements with a team of threads, and writing a tile of them across.

// Adjacent threads that share one piece of work. There may be more than a block has.
struct Team {
    u64 lane, size;
};

// This thread's team, if each has `1 << shift` threads. Returns the team's number.
FUNCTION u64 join_team(u64 shift, Team& team) {
    u64 thread = (u64)blockIdx.x * THREADS + threadIdx.x;
    team = {thread & ((1ull << shift) - 1), 1ull << shift};
    return thread >> shift;
}

// An element is one number, or if `is_pair` two.
struct Cast {
    Number from, to;
    u64 is_pair;
};

FUNCTION u64 result_size(const Cast& cast) { return cast.to.size << cast.is_pair; }

// Without an address, every bit is set.
struct Bitmap {
    u64 address, offset;
};

FUNCTION bool is_clear(Bitmap bitmap, u64 index) {
    u64 bit = bitmap.offset + index;
    return bitmap.address && !(at<u8>(bitmap.address + bit / 8) >> bit % 8 & 1);
}

// The numbers of the element that stands for a null or for padding.
struct Fill {
    u64 first, second;
};

// Elements that lie `stride` bytes apart. For BIT, the stride is the first one's bit.
struct Run {
    u64 address, stride, count;
    Bitmap valid;
    bool fills_nulls;
};

// Where a result goes. With no address nothing is written, and the input is only checked.
FUNCTION u64 advance(u64 target, u64 bytes) { return target ? target + bytes : 0; }

struct alignas(16) Wide {
    u64 low, high;
};

// Loads come in groups, so that several are in flight.
const u32 GROUP = 4;

template <class T> FUNCTION u64 copy_as(u64 source, u64 target, u64 bytes, Team team) {
    u64 count = bytes / sizeof(T), index = team.lane;
    for (; index + (GROUP - 1) * team.size < count; index += GROUP * team.size) {
        T held[GROUP];
        for (u32 k = 0; k < GROUP; k++) held[k] = at<T>(source + (index + k * team.size) * sizeof(T));
        for (u32 k = 0; k < GROUP; k++) at<T>(target + (index + k * team.size) * sizeof(T)) = held[k];
    }
#pragma unroll 1
    for (; index < count; index += team.size) {
        at<T>(target + index * sizeof(T)) = at<T>(source + index * sizeof(T));
    }
    return count * sizeof(T);
}

FUNCTION void copy_bytes(u64 source, u64 target, u64 bytes, Team team) {
    u64 both = source | target, done = 0;
    if (both % 16 == 0) done = copy_as<Wide>(source, target, bytes, team);
    if (both % 4 == 0) done += copy_as<u32>(source + done, target + done, bytes - done, team);
    copy_as<u8>(source + done, target + done, bytes - done, team);
}

FUNCTION void fill_run(const Cast& cast, Fill fill, u64 target, u64 count, Team team) {
#pragma unroll 1
    for (u64 index = team.lane; target && index < count << cast.is_pair; index += team.size) {
        store(target + index * cast.to.size, cast.to.size, index & cast.is_pair ? fill.second : fill.first);
    }
}

// Returns the first of this thread's elements that does not fit or is an unfilled null, or NONE.
__device__ __noinline__ u64 copy_run(Cast cast, Run run, Fill fill, u64 target, Team team) {
    Number from = cast.from;
    u32 pair = cast.is_pair;
    if (!run.valid.address && from.kind == ONE && !target) return NONE;
    if (!run.valid.address && from.kind == RAW && run.stride == from.size << pair && target) {
        copy_bytes(run.address, target, run.count * run.stride, team);
        return NONE;
    }
    u64 count = run.count << pair;
    for (u64 first = team.lane; first < count; first += GROUP * team.size) {
        u64 bits[GROUP];
        bool is_null[GROUP];
#pragma unroll
        for (u32 k = 0; k < GROUP; k++) {
            u64 index = first + k * team.size, element = index >> pair;
            if (index >= count) break;
            u64 address = run.address + element * run.stride + (index & pair) * from.size;
            is_null[k] = is_clear(run.valid, element);
            bits[k] = from.kind == ONE   ? 1
                      : from.kind == BIT ? !is_clear({run.address, run.stride}, element)
                                         : load(address, from.size);
        }
#pragma unroll
        for (u32 k = 0; k < GROUP; k++) {
            u64 index = first + k * team.size;
            if (index >= count) break;
            if (is_null[k]) bits[k] = index & pair ? fill.second : fill.first;
            if (!(is_null[k] ? run.fills_nulls : convert(from, cast.to, bits[k]))) return index >> pair;
            if (target) store(target + index * cast.to.size, cast.to.size, bits[k]);
        }
    }
    return NONE;
}

// A tile is lines of a result's elements in shared memory. Each warp fills some lines.
const u32 LINES = 32, LINE_BYTES = 512, WARP = 32, TILE_WORDS = LINES * (LINE_BYTES + 16) / 16;

// The gap after each line puts the lines in different banks.
FUNCTION u64 line_address(Wide* tile, u32 line, u32 size) {
    return (u64)tile + line * (LINE_BYTES + (size < 4 ? 4 : size));
}

// Writes `len` elements of a line, `stride` bytes apart.
FUNCTION void write_line(u64 line, u32 len, u32 size, u64 target, u64 stride, u32 lane, u32 lanes) {
    u32 part = least(size, 8);
    for (u32 index = lane; index < len; index += lanes) {
        store(target + index * stride, part, load(line + index * size, part));
        if (size > part) store(target + index * stride + 8, 8, load(line + index * size + 8, 8));
    }
}

// Gives adjacent threads different lines, so that they write adjacent elements of a row. Returns
// this thread's line, and how many threads share it.
FUNCTION u32 line_across(u32 lines, u32& lane, u32& lanes) {
    u32 shift = 0;
    while (1u << shift < lines) shift++;
    lane = threadIdx.x >> shift;
    lanes = THREADS >> shift;
    return threadIdx.x & ((1u << shift) - 1);
}
