//! Transposing a block that fits the cache.

use super::vector::{Baseline, Vector};
use super::{Isa, by_width};

/// Where the source lines of a transposition start. Elements within a line are adjacent.
pub(super) trait Lines: Copy {
    /// # Safety
    /// `line` is less than the number of lines.
    unsafe fn start(self, line: usize) -> *const u8;

    /// The bytes from one line to the next, if that is constant.
    fn step(self) -> Option<isize>;
}

/// Lines anywhere in memory, such as the columns of a table.
impl Lines for &[&[u8]] {
    #[inline(always)]
    unsafe fn start(self, line: usize) -> *const u8 {
        // SAFETY: the caller stays below the number of lines.
        unsafe { self.get_unchecked(line) }.as_ptr()
    }

    #[inline(always)]
    fn step(self) -> Option<isize> {
        None
    }
}

/// The first line, and the bytes from each to the next.
impl Lines for (*const u8, isize) {
    #[inline(always)]
    unsafe fn start(self, line: usize) -> *const u8 {
        self.0.wrapping_offset(line as isize * self.1)
    }

    #[inline(always)]
    fn step(self) -> Option<isize> {
        Some(self.1)
    }
}

/// `count` lines of `len` elements, which become `len` rows of `count` adjacent elements.
#[derive(Clone, Copy)]
pub(super) struct Transpose<L> {
    pub(super) lines: L,
    pub(super) count: usize,
    pub(super) len: usize,
    pub(super) out: *mut u8,
    /// The bytes from one output row to the next.
    pub(super) out_step: usize,
}

impl<L: Lines> Transpose<L> {
    /// Writes element `j` of line `i` to element `i` of row `j`, for elements of `width` bytes.
    ///
    /// # Safety
    /// The lines are readable, the rows are writable, and no row overlaps a line or another row.
    pub(super) unsafe fn run(self, isa: Isa, width: usize) {
        // SAFETY: passed on from the caller.
        unsafe { by_width!(width, dispatch(isa, self), self.by_element(width)) }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(always)]
    unsafe fn by_element(self, width: usize) {
        for j in 0..self.len {
            for i in 0..self.count {
                // SAFETY: element `j` of line `i` and element `i` of row `j` both exist.
                unsafe {
                    let out = self.out.add(j * self.out_step + i * width);
                    out.copy_from_nonoverlapping(self.lines.start(i).add(j * width), width);
                }
            }
        }
    }

    /// Register tiles of `16 / W` elements from `16 / W * LANES` lines. The last tile on each side
    /// steps back over its neighbour, so odd sizes need no scalar border.
    ///
    /// # Safety
    /// As for [`run`](Self::run); the CPU has `V`, and the block is at least one tile large.
    #[inline(always)]
    unsafe fn by_tile<V: Vector, const W: usize>(self) {
        let n = 16 / W;
        let tall = n * V::LANES;
        // Lines often share cache sets, so a few at a time are each read for several cache lines. Rows that
        // share them too would push each other out if there were many.
        let stretch = if self.out_step.is_multiple_of(1024) { n.max(8) } else { 64 };
        let starts = (0..self.len).step_by(stretch);
        for (start, i) in
            starts.flat_map(|start| (0..self.count).step_by(tall).map(move |i| (start, i)))
        {
            let i = i.min(self.count - tall);
            for j in (start..self.len.min(start + stretch)).step_by(n) {
                let j = j.min(self.len - n);
                // SAFETY: `j + n <= len` and `i + tall <= count`, so every load is within a line
                // and every store within a row.
                unsafe {
                    let load = |k| V::gather(|lane| self.lines.start(i + lane * n + k).add(j * W));
                    let mut tile = [load(0); 16];
                    for (k, vector) in tile.iter_mut().enumerate().take(n) {
                        *vector = load(k);
                    }
                    // Zipping the two halves log2(n) times transposes each lane's square.
                    for _ in 0..n.ilog2() {
                        let before = tile;
                        for k in 0..n / 2 {
                            (tile[2 * k], tile[2 * k + 1]) = before[k].zip::<W>(before[k + n / 2]);
                        }
                    }
                    for (k, vector) in tile.iter().enumerate().take(n) {
                        vector.store(self.out.add((j + k) * self.out_step + i * W));
                    }
                }
            }
        }
    }
}

/// # Safety
/// As for [`Transpose::run`], with a width of `W`.
unsafe fn dispatch<const W: usize>(isa: Isa, block: Transpose<impl Lines>) {
    let n = 16 / W;
    // SAFETY: each branch checks the sizes and the instruction set that its kernel needs.
    unsafe {
        if W <= 8 && block.len <= 4 && block.lines.step() == Some((block.len * W) as isize) {
            match block.len {
                2 => return split_channels::<W, 2>(isa, block),
                3 => return split_channels::<W, 3>(isa, block),
                4 if W < 4 => return split_channels::<W, 4>(isa, block),
                _ => {}
            }
        }
        if W <= 8 && block.out_step == block.count * W {
            match block.count {
                2 => return join_channels::<W, 2>(isa, block),
                3 => return join_channels::<W, 3>(isa, block),
                4 if W < 4 => return join_channels::<W, 4>(isa, block),
                _ => {}
            }
        }
        if block.len < n || block.count < n {
            return block.by_element(W);
        }
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = isa.avx2.filter(|_| block.count >= 2 * n) {
            return avx2.run(
                #[inline(always)]
                || block.by_tile::<super::vector::Avx2Vector, W>(),
            );
        }
        block.by_tile::<Baseline, W>();
    }
}

/// Interleaved pixels of `C` channels to planes: too narrow for a tile, but a pattern that the
/// compiler vectorises.
///
/// # Safety
/// As for [`Transpose::run`], where the lines are adjacent and `C` elements long.
unsafe fn split_channels<const W: usize, const C: usize>(isa: Isa, block: Transpose<impl Lines>) {
    isa.run(
        #[inline(always)]
        || {
            let Transpose { lines, count, out, out_step, .. } = block;
            // SAFETY: there are `count` pixels, and `C` rows of `count` elements.
            unsafe {
                let pixels = lines.start(0).cast::<[u8; W]>();
                for i in 0..count {
                    for channel in 0..C {
                        let plane = out.add(channel * out_step).cast::<[u8; W]>();
                        plane.add(i).write(pixels.add(i * C + channel).read());
                    }
                }
            }
        },
    );
}

/// The reverse of [`split_channels`].
///
/// # Safety
/// As for [`Transpose::run`], where there are `C` lines and the rows are adjacent.
unsafe fn join_channels<const W: usize, const C: usize>(isa: Isa, block: Transpose<impl Lines>) {
    isa.run(
        #[inline(always)]
        || {
            let Transpose { lines, len, out, .. } = block;
            // SAFETY: there are `C` lines of `len` elements, and `len` pixels.
            unsafe {
                let planes: [*const [u8; W]; C] = std::array::from_fn(|c| lines.start(c).cast());
                for j in 0..len {
                    for (channel, plane) in planes.iter().enumerate() {
                        out.cast::<[u8; W]>().add(j * C + channel).write(plane.add(j).read());
                    }
                }
            }
        },
    );
}
