// Columns as a row-major matrix, and back, by way of a tile in shared memory.
//
// A tile has `segments` of each of its columns. A warp moves one segment at a time, and the whole block moves the
// tile's rows. Each access is of one element, so a column may start at any row.

const u32 WARP = 32, SEGMENT = LOADS * WARP;
template <class T> const u32 TILE_SEGMENTS = sizeof(T) == 8 ? 32 : 64;
// The gap after each column puts the columns in different banks.
template <class T> const u32 GAP = sizeof(T) < 4 ? 4 / sizeof(T) : 1;

// Calls `visit` for each of this thread's rows in a segment, of which the last one of a column has fewer.
template <class Visit> FUNCTION void each_row(i32 left, Visit visit) {
    if (left > (i32)((LOADS - 1) * WARP)) {
        for (u32 k = 0; k < LOADS; k++) visit(k);
    } else {
#pragma unroll 1
        for (u32 k = 0; (i32)(k * WARP) < left; k++) visit(k);
    }
}

template <class T> struct Tile {
    T* elements;
    u32 top, len, width, segments;

    FUNCTION T* column(u32 index) { return elements + index * (segments * SEGMENT + GAP<T>); }

    // Calls `visit` with a column, this thread's first row in one of its segments, and the rows from there on.
    template <class Visit> FUNCTION void each_segment(Visit visit) {
#pragma unroll 1
        for (u32 unit = threadIdx.x / WARP; unit < width * segments; unit += THREADS / WARP) {
            u32 segment = unit / width, row = segment * SEGMENT + threadIdx.x % WARP;
            visit(unit - segment * width, row, (i32)(len - row));
        }
    }

    // Calls `visit` with elements of the tile and their twins in a matrix. Adjacent threads have adjacent ones there.
    template <class M, class Visit> FUNCTION void each_element(M* matrix, u64 pitch, Visit visit) {
        u32 step = THREADS / width, row = threadIdx.x / width, index = threadIdx.x - row * width;
        if (row >= step) return;
        T* own = column(index) + row;
        matrix += (top + row) * pitch + index;
        i32 left = len - row;
#pragma unroll 1
        for (; left > (i32)((LOADS - 1) * step); left -= LOADS * step) {
            for (u32 k = 0; k < LOADS; k++, own += step, matrix += step * pitch) visit(*own, *matrix);
        }
#pragma unroll 1
        for (; left > 0; left -= step, own += step, matrix += step * pitch) visit(*own, *matrix);
    }
};

template <class T> FUNCTION Tile<T> open_tile(u32 number, u32 rows, u32 width, u32 segments) {
    __shared__ T elements[TILE_SEGMENTS<T> * (SEGMENT + GAP<T>)];
    u32 height = segments * SEGMENT, top = number * height;
    return {elements, top, min(height, rows - top), width, segments};
}

// `element` is a `GpuType`, or one more than the last for packed bools. A bitmap starts at some bit of its first byte.
struct Source {
    u64 values, valid, fill;
    u16 element, fills_nulls, value_bit, valid_bit;
};

// The matrix's rows are `pitch` elements apart.
struct JoinJob {
    u64 target, pitch, fault;
    u32 rows, width, segments, unused;
    Source columns[64];
};

// This thread's bits of a segment are in the same place of every fourth byte.
struct SegmentBits {
    const u8* bytes;
    u16 mask;

    FUNCTION SegmentBits(u64 address, u32 bit) : bytes(global<const u8>(address) + bit / 8), mask(1 << bit % 8) {}
    FUNCTION bool operator[](u32 k) const { return (bytes[k * WARP / 8] & mask) != 0; }
};

// False if a number that is not null does not fit.
template <class From, class To> FUNCTION bool read_segment(const Source& source, u32 row, i32 left, To* line) {
    const From* values = global<const From>(source.values) + row;
    bool is_usual = left > (i32)((LOADS - 1) * WARP), fits = true;
    if (is_usual) {
        From held[LOADS];
        for (u32 k = 0; k < LOADS; k++) held[k] = values[k * WARP];
        for (u32 k = 0; k < LOADS; k++) is_usual &= convert_usual(held[k], line[k * WARP]);
        if (is_usual) return true;
    }
#pragma unroll 1
    for (u32 k = 0; k < LOADS; k++) {
        if ((i32)(k * WARP) >= left) break;
        if (convert_any(values[k * WARP], line[k * WARP])) continue;
        fits &= source.valid && !SegmentBits(source.valid, source.valid_bit + row)[k];
    }
    return fits;
}

template <class To> FUNCTION void join(const JoinJob& job) {
    Tile<To> tile = open_tile<To>(blockIdx.x, job.rows, job.width, job.segments);
    tile.each_segment([&](u32 index, u32 row, i32 left) {
        const Source& source = job.columns[index];
        To* line = tile.column(index) + row;
        bool fits = true;
        row += tile.top;
        switch (source.element) {
        case 0: fits = read_segment<u8>(source, row, left, line); break;
        case 1: fits = read_segment<i32>(source, row, left, line); break;
        case 2: fits = read_segment<i64>(source, row, left, line); break;
        case 3: fits = read_segment<f16>(source, row, left, line); break;
        case 4: fits = read_segment<bf16>(source, row, left, line); break;
        case 5: fits = read_segment<f32>(source, row, left, line); break;
        case 6: fits = read_segment<f64>(source, row, left, line); break;
        default:
            SegmentBits bools(source.values, source.value_bit + row);
            each_row(left, [&](u32 k) { convert_usual((u8)bools[k], line[k * WARP]); });
        }
        if (source.valid) {
            SegmentBits valid(source.valid, source.valid_bit + row);
            To fill = same_bits<To>((typename Format<To>::Bits)source.fill);
            bool has_nulls = false;
            each_row(left, [&](u32 k) {
                if (!valid[k]) line[k * WARP] = fill, has_nulls = true;
            });
            fits &= !has_nulls | (source.fills_nulls != 0);
        }
        if (!fits) refuse(job.fault);
    });
    __syncthreads();
    tile.each_element(global<To>(job.target), job.pitch, [](const To& own, To& element) { element = own; });
}

#define JOIN(To, unused) KERNEL join_##To(ARGUMENT JoinJob job) { join<To>(job); }
EACH_TYPE(JOIN, )

// The source's rows and the target's columns are so many elements apart. A tile has a `band` of the columns.
struct SplitJob {
    u64 source, target, source_pitch, target_pitch;
    u32 rows, width, band, bands, segments, unused;
};

template <class T> FUNCTION void split(const SplitJob& job) {
    u32 number = blockIdx.x / job.bands, first = (blockIdx.x - number * job.bands) * job.band;
    Tile<T> tile = open_tile<T>(number, job.rows, min(job.band, job.width - first), job.segments);
    tile.each_element(global<const T>(job.source) + first, job.source_pitch, [](T& own, const T& element) { own = element; });
    __syncthreads();
    tile.each_segment([&](u32 index, u32 row, i32 left) {
        T* target = global<T>(job.target) + (first + index) * job.target_pitch + tile.top + row;
        const T* line = tile.column(index) + row;
        each_row(left, [&](u32 k) { target[k * WARP] = line[k * WARP]; });
    });
}

#define SPLIT(bytes, T) KERNEL split_##bytes(ARGUMENT SplitJob job) { split<T>(job); }
SPLIT(1, u8) SPLIT(2, u16) SPLIT(4, u32) SPLIT(8, u64)
