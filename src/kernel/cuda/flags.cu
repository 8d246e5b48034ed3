// Counting bits, and keeping the items whose bool is true.

// The sum of `value` over the block's earlier threads, and in `total` over all of them.
FUNCTION u64 sum_before(u64* sums, u64 value, u64& total) {
    u64 sum = value;
    for (u32 distance = 1; distance < THREADS; distance *= 2) {
        sums[threadIdx.x] = sum;
        __syncthreads();
        if (threadIdx.x >= distance) sum += sums[threadIdx.x - distance];
        __syncthreads();
    }
    sums[threadIdx.x] = sum;
    __syncthreads();
    total = sums[THREADS - 1];
    return sum - value;
}

struct Bits {
    u64 report, count;
    Bitmap bitmap;
};

const u32 BITS_PER_THREAD = 1024;

// Adds the number of set bits to the report.
KERNEL count_bits(ARGUMENT Bits job) {
    u64 first = job.bitmap.offset, end = first + job.count;
    u64 start = first / 8 + (u64)blockIdx.x * THREADS * (BITS_PER_THREAD / 8) + threadIdx.x, set = 0;
    for (u32 k = 0; k < BITS_PER_THREAD / 8; k++) {
        u64 byte = start + k * THREADS;
        if (byte * 8 >= end) break;
        u32 bits = at<u8>(job.bitmap.address + byte) & ((1u << least(end - byte * 8, 8)) - 1);
        set += __popc(byte * 8 < first ? bits >> first % 8 : bits);
    }
    if (set) atomicAdd(&at<u64>(job.report), set);
}

// `count` bools in rows of `length`, and an item for each. They are worked on in spans.
struct Mask {
    u64 report, flags, count, length;
    // For each span, first the number of true flags in it, and then the number before it.
    u64 sums, spans;
    u64 source, item_bytes, target, kept, offsets, offset_size;
    // How many blocks share the copying of one span, and how many threads that of one item.
    u64 shares, team_shift;
};

const u32 FLAGS_PER_THREAD = 8, SPAN = FLAGS_PER_THREAD * THREADS;

// The bools from `first` on, as bits.
FUNCTION u32 read_flags(const Mask& job, u64 first) {
    u32 bits = 0;
    for (u32 k = 0; k < FLAGS_PER_THREAD; k++) {
        if (first + k >= job.count) break;
        bits |= (at<u8>(job.flags + first + k) != 0) << k;
    }
    return bits;
}

KERNEL count_flags(ARGUMENT Mask job) {
    __shared__ u64 sums[THREADS];
    u64 total, first = (u64)blockIdx.x * SPAN + threadIdx.x * FLAGS_PER_THREAD;
    sum_before(sums, __popc(read_flags(job, first)), total);
    if (threadIdx.x == 0) at<u64>(job.sums + 8ull * blockIdx.x) = total;
}

// One block, in which each thread has adjacent spans. It reports the number of true flags.
KERNEL sum_spans(ARGUMENT Mask job) {
    __shared__ u64 sums[THREADS];
    u64 each = (job.spans + THREADS - 1) / THREADS, first = threadIdx.x * each, own = 0, total;
    u64 end = least(first + each, job.spans);
    for (u64 span = first; span < end; span++) own += at<u64>(job.sums + 8 * span);
    u64 before = sum_before(sums, own, total);
    for (u64 span = first; span < end; span++) {
        own = at<u64>(job.sums + 8 * span);
        at<u64>(job.sums + 8 * span) = before;
        before += own;
    }
    if (threadIdx.x == 0) at<u64>(job.report) = total;
}

// Copies the `kept` items, and writes where each row starts and the last ends. Foreign code may have
// changed the flags since they were counted, so nothing goes past the place that a span was given.
KERNEL unpad(ARGUMENT Mask job) {
    __shared__ u64 sums[THREADS];
    __shared__ u16 chosen[SPAN];
    u64 span = blockIdx.x / (u32)job.shares, share = blockIdx.x % (u32)job.shares, total;
    u64 first = span * SPAN + threadIdx.x * FLAGS_PER_THREAD, start = at<u64>(job.sums + 8 * span);
    u32 bits = read_flags(job, first), next = sum_before(sums, __popc(bits), total);
    u64 end = span + 1 < job.spans ? at<u64>(job.sums + 8 * span + 8) : job.kept;
    u64 row = (first + job.length - 1) / job.length;
    for (u32 k = 0; k < FLAGS_PER_THREAD && first + k < job.count; k++) {
        if (share == 0 && first + k == row * job.length) {
            store(job.offsets + row++ * job.offset_size, job.offset_size, least(start + next, end));
        }
        if (share == 0 && first + k + 1 == job.count) {
            store(job.offsets + row * job.offset_size, job.offset_size, job.kept);
        }
        if (bits >> k & 1) chosen[next++] = threadIdx.x * FLAGS_PER_THREAD + k;
    }
    __syncthreads();
    Team team = {threadIdx.x & ((1u << job.team_shift) - 1), 1u << job.team_shift};
    u64 teams = THREADS >> job.team_shift;
    for (u64 item = share * teams + (threadIdx.x >> job.team_shift); item < total; item += job.shares * teams) {
        if (start + item >= end) break;
        u64 source = job.source + (span * SPAN + chosen[item]) * job.item_bytes;
        copy_bytes(source, job.target + (start + item) * job.item_bytes, job.item_bytes, team);
    }
}
