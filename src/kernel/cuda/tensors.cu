// Strided tensors in row-major order. A fault is the position of its element in the result.

// The source's stride counts bytes, and the result's elements.
struct Axis {
    u64 extent, stride, result_stride;
};

struct Strided {
    u64 report, source, target, count, team_shift, rank;
    Cast cast;
    Axis axes[65];
};

// Finds the `index`th element of the first `rank` axes, in the source and in the result.
FUNCTION u64 locate(const Strided& job, u64 rank, u64 index, u64& position) {
    u64 address = job.source;
    position = 0;
#pragma unroll 1
    while (rank--) {
        const Axis& axis = job.axes[rank];
        u64 rest = rank ? index / axis.extent : 0, own = index - rest * axis.extent;
        address += own * axis.stride;
        position += own * axis.result_stride;
        index = rest;
    }
    return address;
}

// Each of `count` teams copies one run along the last axis.
KERNEL copy_strided(ARGUMENT Strided job) {
    Team team;
    u64 index = join_team(job.team_shift, team), position;
    if (index >= job.count) return;
    const Axis& last = job.axes[job.rank - 1];
    Run run = {locate(job, job.rank - 1, index, position), last.stride, last.extent};
    u64 fault = copy_run(job.cast, run, {}, advance(job.target, position * result_size(job.cast)), team);
    if (fault != NONE) report(job.report, position + fault);
}

// Each block copies a tile of the last two axes. The source is read along the first of them, and the
// result is written along the second.
KERNEL transpose(ARGUMENT Strided job) {
    __shared__ Wide tile[TILE_WORDS];
    const Axis &along = job.axes[job.rank - 2], &across = job.axes[job.rank - 1];
    u32 size = result_size(job.cast), height = LINE_BYTES / size;
    u32 tiles_across = (across.extent + LINES - 1) / LINES, tiles_along = (along.extent + height - 1) / height;
    u32 band = blockIdx.x / tiles_across;
    u64 left = (u64)(blockIdx.x % tiles_across) * LINES, top = (u64)(band % tiles_along) * height, position;
    u64 corner = locate(job, job.rank - 2, band / tiles_along, position) + top * along.stride + left * across.stride;
    position += top * along.result_stride + left;
    u32 lines = least(LINES, across.extent - left), len = least(height, along.extent - top);
    for (u32 line = threadIdx.x / WARP; line < lines; line += THREADS / WARP) {
        Run run = {corner + line * across.stride, along.stride, len};
        u64 fault = copy_run(job.cast, run, {}, line_address(tile, line, size), {threadIdx.x % WARP, WARP});
        if (fault != NONE) report(job.report, position + fault * along.result_stride + line);
    }
    __syncthreads();
    u32 lane, lanes, line = line_across(lines, lane, lanes);
    if (line >= lines) return;
    u64 target = job.target + (position + line) * size;
    write_line(line_address(tile, line, size), len, size, target, along.result_stride * size, lane, lanes);
}

// Each thread packs eight of `count` bools into a byte.
KERNEL pack_bits(ARGUMENT Strided job) {
    u64 byte = (u64)blockIdx.x * THREADS + threadIdx.x, position;
    if (byte * 8 >= job.count) return;
    u32 bits = 0;
#pragma unroll
    for (u32 bit = 0; bit < 8; bit++) {
        if (byte * 8 + bit >= job.count) break;
        bits |= (at<u8>(locate(job, job.rank, byte * 8 + bit, position)) != 0) << bit;
    }
    at<u8>(job.target + byte) = bits;
}
