// Following a column from a row to its values, as `column/level/` does on the host.
//
// A job's structs lie in one table, and refer to each other by their offsets in it. Every offset and
// key of the column is checked as it is read. A cell is one element of the result, or where a list
// has to be empty, that list.

template <class T> FUNCTION const T& entry(u64 table, u64 offset, u64 index = 0) {
    return at<const T>(table + offset + index * sizeof(T));
}

struct Integers {
    u64 address;
    Number type;
};

// A negative integer becomes one that is past any limit.
FUNCTION u64 read_integer(const Integers& integers, u64 index) {
    u64 bits = load(integers.address + index * integers.type.size, integers.type.size);
    return integers.type.kind == INT ? extend_sign(bits, integers.type.size) : bits;
}

struct Buffer {
    u64 address, len;
};

// The slots of NOTHING are all null, and those of REFUSED all faults.
enum LinkKind { FIXED, LIST, LIST_VIEW, DICTIONARY, BINARY, BINARY_VIEW, NOTHING, REFUSED };

// How a slot finds its children, of which there are `limit`. For the binary kinds, `size` is that of
// a number, and `limit` counts the `buffers`.
struct Link {
    u64 kind, size, offset, limit, buffers;
    Integers starts, sizes;
};

// Adjacent slots of one level. Those of the values lie at `base`.
struct Slots {
    u64 base, first, count;
};

FUNCTION bool is_inside(u64 first, u64 count, u64 limit) {
    if (first > limit) return false;
    if (count > limit - first) return false;
    return true;
}

// The children of one slot. False if they are not there.
__device__ __noinline__ bool find_children(u64 table, const Link& link, u64 slot, Slots& children) {
    u64 first, count, buffer = 0;
    if (link.kind == FIXED) {
        children = {children.base, (link.offset + slot) * link.size, link.size};
        return true;
    } else if (link.kind == REFUSED) {
        return false;
    } else if (link.kind == BINARY_VIEW) {
        // Up to 12 bytes lie in the view itself, which is in buffer 0.
        count = read_integer(link.starts, 4 * slot);
        buffer = count <= 12 ? 0 : read_integer(link.starts, 4 * slot + 2) + 1;
        first = count <= 12 ? (link.offset + slot) * 16 + 4 : read_integer(link.starts, 4 * slot + 3);
    } else {
        first = read_integer(link.starts, slot);
        count = link.kind == DICTIONARY  ? 1
                : link.kind == LIST_VIEW ? read_integer(link.sizes, slot)
                                         : read_integer(link.starts, slot + 1) - first;
        buffer = 1;
    }
    if (link.kind < BINARY) {
        children = {children.base, first, count};
        return is_inside(first, count, link.limit);
    }
    if (buffer >= link.limit) return false;
    const Buffer& bytes = entry<Buffer>(table, link.buffers, buffer);
    children = {bytes.address + first, 0, count / link.size};
    if (!is_inside(first, count, bytes.len)) return false;
    return count % link.size == 0;
}

struct Extents {
    Integers integers;
    Bitmap valid;
};

enum ShapeKind { FROM_LENGTH, FROM_LIST, FROM_FIELDS };

// Where the lengths of a slot's axes are found. `declared` has one for each, or NONE for a free one,
// and `known` is their product.
struct Shape {
    u64 kind, rank, declared, known;
    Link list;
    Extents extents[3];
};

// The length of one axis of a slot that has `count` children, or NONE.
__device__ __noinline__ u64 find_extent(u64 table, const Shape& shape, u64 slot, u64 count, u64 axis) {
    if (shape.kind == FROM_LENGTH) {
        u64 declared = entry<u64>(table, shape.declared, axis);
        return declared != NONE ? declared : shape.known ? count / shape.known : 0;
    }
    if (shape.kind == FROM_LIST) {
        Slots list = {};
        if (!find_children(table, shape.list, slot, list)) return NONE;
        if (list.count != shape.rank) return NONE;
        slot = list.first + axis;
    }
    const Extents& extents = shape.extents[shape.kind == FROM_LIST ? 0 : axis];
    return is_clear(extents.valid, slot) ? NONE : read_integer(extents.integers, slot);
}

FUNCTION bool has_shape(u64 table, const Shape& shape, u64 slot, u64 count) {
    u64 product = 1;
#pragma unroll 1
    for (u64 axis = 0; axis < shape.rank; axis++) {
        u64 extent = find_extent(table, shape, slot, count, axis), declared = entry<u64>(table, shape.declared, axis);
        if (extent >= SIGN) return false;
        if (declared != NONE && extent != declared) return false;
        product = __umul64hi(product, extent) ? NONE : product * extent;
    }
    return product == count;
}

// What becomes of a null. Under a MASKED one, a view needs as many values as under a valid slot.
enum Nulls { FAULTY, FILLED, MASKED };

// Each slot has `cells` cells, and `size` children unless that is NONE. A level `is_dense` if it has
// nothing to check. A `shape` of 0 means none.
struct Level {
    Bitmap valid;
    u64 nulls, size, cells, child_cells, is_dense, shape;
    Link link;
};

enum Found { CHILDREN, NULL_SLOT, FAULT };

FUNCTION Found open_slot(u64 table, const Level& level, u64 slot, Slots& children) {
    if (level.link.kind == NOTHING || is_clear(level.valid, slot)) return NULL_SLOT;
    if (!find_children(table, level.link, slot, children)) return FAULT;
    if (level.size != NONE && children.count != level.size) return FAULT;
    if (level.shape && !has_shape(table, entry<Shape>(table, level.shape), slot, children.count)) return FAULT;
    return CHILDREN;
}

// Rows of `cells` cells each, `depth` levels, and then values. For BIT, `bit` is that of value 0.
// Ragged rows are the slots of level `lists`, and their items have `per_item` children each.
struct Chunk {
    u64 levels, depth, cells, lists, per_item, values, bit, nulls;
    Bitmap valid;
    Cast cast;
    Fill fill;
};

// Where some cells go, or else where their values have to lie if they are to be a view.
struct Place {
    u64 target, expected;
};

FUNCTION u64 stored_size(const Chunk& chunk) { return chunk.cast.from.size << chunk.cast.is_pair; }

FUNCTION Place skip_cells(const Chunk& chunk, Place place, u64 cells) {
    return {advance(place.target, cells * result_size(chunk.cast)), advance(place.expected, cells * stored_size(chunk))};
}

// Each `read_` function returns the first faulty cell that this thread met, or NONE.
FUNCTION u64 read_values(const Chunk& chunk, Slots slots, Place place, Team team) {
    Run run = {slots.base + slots.first * stored_size(chunk), stored_size(chunk), slots.count,
               {chunk.valid.address, chunk.valid.offset + slots.first}, chunk.nulls != FAULTY};
    if (place.expected && run.address != place.expected) return 0;
    if (chunk.cast.from.kind == BIT) run.address = slots.base, run.stride = chunk.bit + slots.first;
    return copy_run(chunk.cast, run, chunk.fill, place.target, team);
}

// Whether a null slot covers the values that a valid one would have, whatever is null among them.
// Lists of lists are not followed, and so make a copy.
FUNCTION bool covers(u64 table, const Chunk& chunk, u64 depth, u64 slot, u64 expected) {
    u64 cells = entry<Level>(table, chunk.levels, depth).cells;
    Slots slots = {chunk.values, slot, 1};
#pragma unroll 1
    for (; depth < chunk.depth; depth++) {
        const Link& link = entry<Level>(table, chunk.levels, depth).link;
        if (link.kind == FIXED) {
            slots = {slots.base, (link.offset + slots.first) * link.size, slots.count * link.size};
            continue;
        }
        if (link.kind != LIST || slots.count != 1) return false;
        if (!find_children(table, link, slots.first, slots)) return false;
    }
    return slots.count == cells && slots.base + slots.first * stored_size(chunk) == expected;
}

// One cell of the slots from `slots.first` on.
__device__ __noinline__ bool read_cell(u64 table, const Chunk& chunk, u64 depth, Slots slots, u64 cell, Place place) {
    u64 cells = depth < chunk.depth ? entry<Level>(table, chunk.levels, depth).cells : 1;
    for (;; depth++) {
        u64 index = cells == 1 ? cell : cell / cells;
        slots.first += index;
        cell -= index * cells;
        if (depth == chunk.depth) break;
        const Level& level = entry<Level>(table, chunk.levels, depth);
        Found found = open_slot(table, level, slots.first, slots);
        if (found == NULL_SLOT) fill_run(chunk.cast, chunk.fill, place.target, 1, {0, 1});
        if (found != CHILDREN) return found == NULL_SLOT && level.nulls == FILLED;
        if (!slots.count) return true;
        cells = level.child_cells;
    }
    return read_values(chunk, {slots.base, slots.first, 1}, place, {0, 1}) == NONE;
}

// All cells of some slots: as one run where they are one, and else cell by cell.
FUNCTION u64 read_slots(u64 table, const Chunk& chunk, u64 depth, Slots slots, Place place, Team team) {
#pragma unroll 1
    for (; depth < chunk.depth && slots.count; depth++) {
        const Level& level = entry<Level>(table, chunk.levels, depth);
        if (level.is_dense) {
            slots = {slots.base, (level.link.offset + slots.first) * level.size, slots.count * level.size};
            continue;
        }
        if (slots.count > 1) {
#pragma unroll 1
            for (u64 cell = team.lane; cell < slots.count * level.cells; cell += team.size) {
                if (!read_cell(table, chunk, depth, slots, cell, skip_cells(chunk, place, cell))) return cell;
            }
            return NONE;
        }
        Found found = open_slot(table, level, slots.first, slots);
        if (found == CHILDREN) continue;
        if (found == FAULT || level.nulls == FAULTY) return 0;
        if (level.nulls == MASKED) return covers(table, chunk, depth, slots.first, place.expected) ? NONE : 0;
        fill_run(chunk.cast, chunk.fill, place.target, level.cells, team);
        return NONE;
    }
    return slots.count ? read_values(chunk, slots, place, team) : NONE;
}

// `starts` has the first row of each of `count` chunks, and then the number of rows. A fault is
// reported as `key` plus its row.
struct Column {
    u64 chunks, starts, count, width, key;
};

// The chunk that has `row`, which then counts from that chunk's start. `rest` gets the rows left in it.
FUNCTION const Chunk& find_chunk(u64 table, const Column& column, u64& row, u64& rest) {
    u64 low = 0, high = column.count;
    while (high - low > 1) {
        u64 middle = (low + high) / 2;
        if (entry<u64>(table, column.starts, middle) <= row) low = middle;
        else high = middle;
    }
    rest = entry<u64>(table, column.starts, high) - row;
    row -= entry<u64>(table, column.starts, low);
    return entry<Chunk>(table, column.chunks, low);
}

// Adjacent rows into adjacent elements. Returns the first faulty one among them, or NONE.
FUNCTION u64 read_rows(u64 table, const Column& column, u64 first, u64 count, Place place, Team team) {
#pragma unroll 1
    for (u64 done = 0, rest; done < count; done += rest) {
        u64 row = first + done;
        const Chunk& chunk = find_chunk(table, column, row, rest);
        Slots rows = {chunk.values, row, least(rest, count - done)};
        u64 fault = read_slots(table, chunk, 0, rows, skip_cells(chunk, place, done * column.width), team);
        if (fault != NONE) return done + fault / chunk.cells;
    }
    return NONE;
}
