// The kernels for columns: rows one after the other, side by side, or evened out.

// `count` rows of a column: those at `indices`, or without these those from `first` on. Each goes
// `pitch` bytes after the one before. An index that is no row is reported as its position.
struct Rows {
    u64 table, report, first, count, target, pitch, team_shift;
    Integers indices;
    Column column;
};

// Each team has `group` rows.
struct Gather {
    Rows rows;
    u64 group, expected, expected_pitch;
};

KERNEL gather(ARGUMENT Gather job) {
    const Rows& rows = job.rows;
    Team team;
    u64 position = join_team(rows.team_shift, team) * job.group;
    if (position >= rows.count) return;
    u64 row = rows.indices.address ? read_integer(rows.indices, position) : rows.first + position;
    if (row >= entry<u64>(rows.table, rows.column.starts, rows.column.count)) return report(rows.report, position);
    Place place = {advance(rows.target, position * rows.pitch), advance(job.expected, position * job.expected_pitch)};
    u64 fault = read_rows(rows.table, rows.column, row, least(job.group, rows.count - position), place, team);
    if (fault != NONE) report(rows.report, rows.column.key + position + fault);
}

// One column of a matrix: a cell of each row of a column, and where that of the first row goes.
struct Line {
    u64 column, cell, target;
};

// With `by_columns`, adjacent rows are adjacent in the result.
struct Matrix {
    u64 table, report, first, count, lines, line_count, size, pitch, by_columns;
};

// Each block copies a tile.
KERNEL join_columns(ARGUMENT Matrix job) {
    __shared__ Wide tile[TILE_WORDS];
    u32 size = job.size, height = LINE_BYTES / size, tiles_across = (job.line_count + LINES - 1) / LINES;
    u64 left = (u64)(blockIdx.x % tiles_across) * LINES, top = (u64)(blockIdx.x / tiles_across) * height;
    u32 lines = least(LINES, job.line_count - left), len = least(height, job.count - top);
    u32 lane = threadIdx.x % WARP, lanes = WARP;
    for (u32 index = threadIdx.x / WARP; index < lines; index += THREADS / WARP) {
        const Line& line = entry<Line>(job.table, job.lines, left + index);
        const Column& column = entry<Column>(job.table, line.column);
        u64 target = line_address(tile, index, size), fault = NONE;
        if (column.width == 1) {
            fault = read_rows(job.table, column, job.first + top, len, {target}, {lane, WARP});
        } else {
            for (u32 k = lane; k < len && fault == NONE; k += WARP) {
                u64 row = job.first + top + k, rest;
                const Chunk& chunk = find_chunk(job.table, column, row, rest);
                if (!read_cell(job.table, chunk, 0, {chunk.values, row}, line.cell, {target + k * size})) fault = k;
            }
        }
        if (fault != NONE) report(job.report, column.key + top + fault);
    }
    __syncthreads();
    u32 index = job.by_columns ? threadIdx.x / WARP : line_across(lines, lane, lanes);
    for (; index < lines; index += job.by_columns ? THREADS / WARP : LINES) {
        u64 target = entry<Line>(job.table, job.lines, left + index).target + top * job.pitch;
        write_line(line_address(tile, index, size), len, size, target, job.pitch, lane, lanes);
    }
}

// One of a row's ragged axes, in the stored order. At most `limit` of it is kept in `room`, whose
// elements are `stride` apart in the result.
struct RaggedAxis {
    u64 room, limit, stride;
};

enum Cut { NO_CUT, CUT_LEFT, CUT_RIGHT };

// Rows with `rank` ragged axes, and items of `width` elements. Padded, each has `cells` items. With
// `marks_items`, an item is one bool that says whether it has no null.
struct Ragged {
    Rows rows;
    u64 axes, rank, width, cells, cut, pads_left, marks_items, offsets;
};

// A ragged row: the slot of its list, and the list's children. A null row has none.
struct List {
    const Chunk* chunk;
    u64 position, slot;
    Slots children;
    Found found;
};

// Gives this thread's team a row. False if there is none for it, or the row's fault has been reported.
FUNCTION bool open_row(const Rows& rows, Team& team, List& list) {
    list.position = join_team(rows.team_shift, team);
    if (list.position >= rows.count) return false;
    u64 row = rows.first + list.position, rest;
    const Chunk& chunk = find_chunk(rows.table, rows.column, row, rest);
    list.chunk = &chunk;
    list.children = {chunk.values, row, 1};
    list.found = CHILDREN;
#pragma unroll 1
    for (u64 depth = 0; depth <= chunk.lists && list.found == CHILDREN; depth++) {
        list.slot = list.children.first;
        list.found = open_slot(rows.table, entry<Level>(rows.table, chunk.levels, depth), list.slot, list.children);
    }
    if (list.found == NULL_SLOT) list.children.count = 0;
    if (list.found == FAULT) report(rows.report, list.position);
    return list.found != FAULT;
}

FUNCTION u64 extent_of(const Ragged& job, const List& list, u64 axis) {
    const Chunk& chunk = *list.chunk;
    if (list.found == NULL_SLOT) return 0;
    if (job.rank == 1) return chunk.per_item == 1 ? list.children.count : list.children.count / chunk.per_item;
    u64 table = job.rows.table, shape = entry<Level>(table, chunk.levels, chunk.lists).shape;
    return find_extent(table, entry<Shape>(table, shape), list.slot, list.children.count, axis);
}

// The part of an axis that is kept, and the padding before it.
struct Kept {
    u64 first, count, before;
};

// False if the axis is too long and may not be cut.
FUNCTION bool fit(const Ragged& job, u64 axis, u64 extent, Kept& kept) {
    const RaggedAxis& own = entry<RaggedAxis>(job.rows.table, job.axes, axis);
    kept.count = least(extent, own.limit);
    kept.first = job.cut == CUT_LEFT ? extent - kept.count : 0;
    kept.before = job.pads_left ? own.room - kept.count : 0;
    return job.cut != NO_CUT || extent == kept.count;
}

// Reports the greatest length of each axis, after the fault.
KERNEL measure_rows(ARGUMENT Ragged job) {
    Team team;
    List list;
    Kept kept;
    if (!open_row(job.rows, team, list)) return;
    for (u64 axis = 0; axis < job.rank; axis++) {
        u64 extent = extent_of(job, list, axis), longest = job.rows.report + 8 * (axis + 1);
        if (!fit(job, axis, extent, kept)) report(job.rows.report, list.position);
        if (extent > at<volatile u64>(longest)) atomicMax(&at<u64>(longest), extent);
    }
}

// Puts each row's items where `offsets` says, which the host has worked out. Without offsets it only
// checks them.
KERNEL join_rows(ARGUMENT Ragged job) {
    Team team;
    List list;
    if (!open_row(job.rows, team, list)) return;
    const Chunk& chunk = *list.chunk;
    u64 table = job.rows.table, start = 0;
    if (job.offsets) {
        start = entry<u64>(table, job.offsets, list.position);
        u64 items = entry<u64>(table, job.offsets, list.position + 1) - start;
        if (list.children.count != items * chunk.per_item) return report(job.rows.report, list.position);
    }
    Place place = skip_cells(chunk, {job.rows.target}, start * job.width);
    if (read_slots(table, chunk, chunk.lists + 1, list.children, place, team) != NONE) {
        report(job.rows.report, list.position);
    }
}

KERNEL pad_lists(ARGUMENT Ragged job) {
    Team team;
    List list;
    Kept kept;
    if (!open_row(job.rows, team, list)) return;
    if (!fit(job, 0, extent_of(job, list, 0), kept)) return report(job.rows.report, list.position);
    const Chunk& chunk = *list.chunk;
    u64 table = job.rows.table, after = kept.before + kept.count;
    Place row = {advance(job.rows.target, list.position * job.rows.pitch)};
    Place place = skip_cells(chunk, row, kept.before * job.width);
    fill_run(chunk.cast, chunk.fill, row.target, kept.before * job.width, team);
    fill_run(chunk.cast, chunk.fill, skip_cells(chunk, row, after * job.width).target, (job.cells - after) * job.width, team);
    Slots items = {list.children.base, list.children.first + kept.first * chunk.per_item, kept.count * chunk.per_item};
    if (job.marks_items) {
#pragma unroll 1
        for (u64 item = team.lane; item < kept.count; item += team.size) {
            Slots own = {items.base, items.first + item * chunk.per_item, chunk.per_item};
            at<u8>(place.target + item) = read_slots(table, chunk, chunk.lists + 1, own, {}, {0, 1}) == NONE;
        }
    } else if (read_slots(table, chunk, chunk.lists + 1, items, place, team) != NONE) {
        report(job.rows.report, list.position);
    }
}

// One loop writes the padding and another the values, so neither has to keep a row's shape.
KERNEL pad_tensors(ARGUMENT Ragged job) {
    Team team;
    List list;
    Kept kept;
    if (!open_row(job.rows, team, list)) return;
    const Chunk& chunk = *list.chunk;
    u64 table = job.rows.table;
    Place row = {advance(job.rows.target, list.position * job.rows.pitch)};
    for (u64 cell = team.lane; cell < job.cells; cell += team.size) {
        bool is_padding = false;
        for (u64 axis = 0; axis < job.rank; axis++) {
            const RaggedAxis& own = entry<RaggedAxis>(table, job.axes, axis);
            fit(job, axis, extent_of(job, list, axis), kept);
            is_padding |= cell / own.stride % own.room - kept.before >= kept.count;
        }
        if (is_padding) fill_run(chunk.cast, chunk.fill, skip_cells(chunk, row, cell).target, 1, {0, 1});
    }
    for (u64 cell = team.lane; cell < list.children.count; cell += team.size) {
        u64 rest = cell, position = 0;
        bool is_kept = true;
        for (u64 axis = job.rank; axis--;) {
            u64 extent = extent_of(job, list, axis), index = rest % extent;
            rest /= extent;
            fit(job, axis, extent, kept);
            is_kept &= index - kept.first < kept.count;
            position += (index - kept.first + kept.before) * entry<RaggedAxis>(table, job.axes, axis).stride;
        }
        Place place = is_kept ? skip_cells(chunk, row, position) : Place{};
        if (!read_cell(table, chunk, chunk.lists + 1, list.children, cell, place)) report(job.rows.report, list.position);
    }
}
