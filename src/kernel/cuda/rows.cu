// Chosen rows, and padded ones. Adjacent threads write adjacent words, whatever the length of a row.

// The result has `count` words. The source has at least one row.
struct TakeJob {
    u64 source, target, indices, rows, fault;
    u32 count, words;
    Divisor by_words;
};

template <class Word, class Index> FUNCTION void take(const TakeJob& job) {
    u32 first = blockIdx.x * (LOADS * THREADS) + threadIdx.x;
    Word held[LOADS];
    bool fits = true;
#pragma unroll
    for (u32 k = 0; k < LOADS; k++) {
        u32 word = min(first + k * THREADS, job.count - 1), position = divide(word, job.by_words);
        // A negative index becomes one that is past any limit.
        u64 row = (i64)global<const Index>(job.indices)[position];
        fits &= row < job.rows;
        held[k] = global<const Word>(job.source)[least(row, job.rows - 1) * job.words + (word - position * job.words)];
    }
    if (!fits) refuse(job.fault);
    Word* target = global<Word>(job.target) + first;
#pragma unroll
    for (u32 k = 0; k < LOADS; k++) {
        if (first + k * THREADS >= job.count) break;
        target[k * THREADS] = held[k];
    }
}

#define TAKE(bytes, Word) \
    KERNEL take_##bytes##_i32(ARGUMENT TakeJob job) { take<Word, i32>(job); } \
    KERNEL take_##bytes##_i64(ARGUMENT TakeJob job) { take<Word, i64>(job); }
typedef Vector<u32, 4> Sixteen;
TAKE(1, u8) TAKE(2, u16) TAKE(4, u32) TAKE(8, u64) TAKE(16, Sixteen)

// Lists of `items` numbers in all, each in `room` of the result's `count`. At most `kept` of a list are kept, and
// one of more than `longest` is a fault. The two sides are 1 for left, and 0 for right.
struct PadJob {
    u64 values, offsets, valid, target, mask, fill, fault;
    u32 items, valid_bit, count, room, kept, longest, cut_side, pad_side;
    Divisor by_room;
};

// The items of a list that are kept, and the cell of the result where they start.
struct alignas(16) Kept {
    u32 first, count, cell;
};

// A list that is null or has a fault keeps nothing.
template <class Offset> FUNCTION Kept keep(const PadJob& job, u32 row) {
    u32 bit = job.valid_bit + row;
    if (job.valid && !(global<const u8>(job.valid)[bit / 8] >> bit % 8 & 1)) return {};
    Offset start = global<const Offset>(job.offsets)[row], end = global<const Offset>(job.offsets)[row + 1];
    if (start > end || end > job.items || end - start > job.longest) return refuse(job.fault), Kept{};
    u32 len = end - start, count = min(len, job.kept);
    return {(u32)start + job.cut_side * (len - count), count, row * job.room + job.pad_side * (job.room - count)};
}

// A block first looks at each list that its cells belong to.
template <class From, class To, class Offset> FUNCTION void pad(const PadJob& job) {
    __shared__ Kept lists[LOADS * THREADS];
    u32 first = blockIdx.x * (LOADS * THREADS), last = min(first + LOADS * THREADS, job.count) - 1;
    u32 top = divide(first, job.by_room);
#pragma unroll 1
    for (u32 row = top + threadIdx.x; row <= divide(last, job.by_room); row += THREADS) lists[row - top] = keep<Offset>(job, row);
    __syncthreads();
    first += threadIdx.x;
    To held[LOADS];
    bool is_item[LOADS];
#pragma unroll
    for (u32 k = 0; k < LOADS; k++) {
        u32 cell = min(first + k * THREADS, last);
        Kept list = lists[divide(cell, job.by_room) - top];
        is_item[k] = cell - list.cell < list.count;
        held[k] = is_item[k] ? (To)global<const From>(job.values)[list.first + (cell - list.cell)] : (To)job.fill;
    }
    To* target = global<To>(job.target) + first;
    u8* mask = global<u8>(job.mask) + first;
#pragma unroll
    for (u32 k = 0; k < LOADS; k++) {
        if (first + k * THREADS > last) break;
        target[k * THREADS] = held[k];
        mask[k * THREADS] = is_item[k];
    }
}

#define PAD(name, From, To) \
    KERNEL pad_##name##_i32(ARGUMENT PadJob job) { pad<From, To, u32>(job); } \
    KERNEL pad_##name##_i64(ARGUMENT PadJob job) { pad<From, To, u64>(job); }
PAD(1, u8, u8) PAD(2, u16, u16) PAD(4, u32, u32) PAD(8, u64, u64) PAD(widened, i32, i64)
