//! Copying between any two arrangements of the same shape.

use std::convert::Infallible;

use super::transpose::Transpose;
use super::{Isa, Out, by_width, threads};
use crate::error::Result;
use crate::layout::{Axes, Layout};
use crate::ptr::SharedPtr;

/// One axis of a copy, with its steps in bytes.
#[derive(Clone, Copy, Debug)]
struct Axis {
    len: usize,
    from: isize,
    to: isize,
}

/// A transposed block spans at most this many bytes of each source line and each output row.
const BLOCK_SIDE: usize = 1024;
/// A transposed block has about this many bytes in all, so that it stays in the cache.
const BLOCK_BYTES: usize = 1 << 16;

/// Appends the `width`-byte elements of the layout `from` over `source`, in row-major order.
///
/// # Safety
/// Those elements are initialised and readable, and are not the cursor's memory.
pub(crate) unsafe fn gather(
    source: *const u8,
    from: &Layout,
    width: usize,
    out: &mut Out<'_>,
) -> Result<()> {
    let to = Layout::row_major(from.shape())?;
    // SAFETY: the caller vouches for the source, and the elements of `to` are exactly these bytes.
    unsafe {
        out.append(to.byte_span(width)?.end, |out| {
            copy(Isa::best(), source, from, out, &to, width);
            Ok(())
        })
    }
}

/// [`copy`] between two slices. `to` has to be a part of a dense layout.
pub(crate) fn copy_between(
    isa: Isa,
    (source, from): (&[u8], &Layout),
    (out, to): (&mut [u8], &Layout),
    width: usize,
) -> Result<()> {
    assert!(from.shape() == to.shape() && to.is_nested());
    from.check_within(width, source.len())?;
    to.check_within(width, out.len())?;
    // SAFETY: the layouts have one shape and lie in two separate slices, and a nested layout's
    // elements are distinct.
    unsafe { copy(isa, source.as_ptr(), from, out.as_mut_ptr(), to, width) };
    Ok(())
}

/// Copies each `width`-byte element of the layout `from` over `source` to the same index of the
/// layout `to` over `out`. Bytes between the elements are not touched on either side.
///
/// # Safety
/// The shapes are equal. The elements of `from` are readable. Those of `to` are writable, and
/// overlap neither each other nor the source.
pub(super) unsafe fn copy(
    isa: Isa,
    source: *const u8,
    from: &Layout,
    out: *mut u8,
    to: &Layout,
    width: usize,
) {
    debug_assert_eq!(from.shape(), to.shape());
    if from.is_empty() {
        return;
    }
    let source = SharedPtr::new(source.wrapping_add(from.offset() * width));
    let out = SharedPtr::new(out.wrapping_add(to.offset() * width));
    let (mut outer, width) = simplify(from, to, width);

    // The innermost axis runs along the output. If another runs along the source, the two are a
    // transposition, and are cut into blocks.
    let unit = Axis { len: 1, from: 0, to: 0 };
    let inner = outer.pop().unwrap_or(unit);
    let across = outer.iter().position(|axis| axis.from == width as isize && axis.to > 0);
    let across = across
        .filter(|_| inner.to == width as isize && width < BLOCK_SIDE)
        .map(|axis| outer.remove(axis));
    let (inner_block, across_block) = match across {
        Some(across) => block_shape(inner.len, across.len, width),
        None => (BLOCK_BYTES.div_ceil(width).min(inner.len), 1),
    };
    let side = across.unwrap_or(unit);
    for (axis, block) in [(side, across_block), (inner, inner_block)] {
        let step = |bytes: isize| bytes.wrapping_mul(block as isize);
        outer.push(Axis {
            len: axis.len.div_ceil(block),
            from: step(axis.from),
            to: step(axis.to),
        });
    }

    let blocks = outer.iter().map(|axis| axis.len).product();
    let block_bytes = inner_block * across_block * width;
    let Ok(()) = threads::for_ranges::<Infallible>(blocks, block_bytes, 1, &|range| {
        let mut cursor = AxesIndex::new(&outer, range.start);
        for _ in range {
            let [.., j, i] = cursor.index[..] else { unreachable!("two axes were pushed") };
            let count = inner_block.min(inner.len - i * inner_block);
            let len = across_block.min(side.len - j * across_block);
            let source = source.get().wrapping_offset(cursor.from).cast_const();
            let out = out.get().wrapping_offset(cursor.to);
            // SAFETY: the blocks divide the indices among them, so this one touches only elements
            // of the two layouts, and writes none that another block writes.
            unsafe {
                if across.is_some() {
                    let out_step = side.to as usize;
                    Transpose { lines: (source, inner.from), count, len, out, out_step }
                        .run(isa, width);
                } else {
                    let axis = Axis { len: count, ..inner };
                    by_width!(
                        width,
                        line(isa, source, out, axis),
                        any_line(source, out, axis, width)
                    );
                }
            }
            cursor.advance(&outer);
        }
        Ok(())
    });
}

/// The axes in the output's order, merged where both sides allow. A run that is adjacent on both
/// sides becomes one wide element, or several if it is long enough to share among threads.
fn simplify(from: &Layout, to: &Layout, mut width: usize) -> (Axes<Axis>, usize) {
    let mut sorted: Axes<Axis> = (from.axes().zip(to.axes()))
        .filter(|&((len, _), _)| len > 1)
        .map(|((len, from), (_, to))| Axis {
            len,
            from: from * width as isize,
            to: to * width as isize,
        })
        .collect();
    sorted.sort_by_key(|axis| std::cmp::Reverse(axis.to.unsigned_abs()));
    let mut axes = Axes::<Axis>::new();
    for axis in sorted {
        let spans = |step: isize, outer: isize| step.checked_mul(axis.len as isize) == Some(outer);
        match axes.last_mut() {
            Some(outer) if spans(axis.from, outer.from) && spans(axis.to, outer.to) => {
                *outer = Axis { len: outer.len * axis.len, ..axis };
            }
            _ => axes.push(axis),
        }
    }
    if let Some(&Axis { len, from, to }) = axes.last()
        && from == width as isize
        && to == from
        && len * width <= BLOCK_BYTES
    {
        width *= len;
        axes.pop();
    }
    (axes, width)
}

/// The lines, and the elements of each, in one transposed block. A short side leaves its share
/// to the other.
fn block_shape(lines: usize, len: usize, width: usize) -> (usize, usize) {
    let area = BLOCK_BYTES / width;
    let side = (BLOCK_SIDE / width).min(area.isqrt().next_power_of_two());
    let len = len.min(side.max(area / lines));
    (lines.min((area / len).next_power_of_two()), len)
}

/// An index into some axes, and the byte offsets that it stands for.
struct AxesIndex {
    index: Axes<usize>,
    from: isize,
    to: isize,
}

impl AxesIndex {
    fn new(axes: &[Axis], mut position: usize) -> Self {
        let mut cursor = Self { index: Axes::from_elem(0, axes.len()), from: 0, to: 0 };
        for (k, axis) in axes.iter().enumerate().rev() {
            cursor.shift(k, axis, (position % axis.len) as isize);
            position /= axis.len;
        }
        cursor
    }

    #[inline]
    fn advance(&mut self, axes: &[Axis]) {
        for (k, axis) in axes.iter().enumerate().rev() {
            if self.index[k] + 1 < axis.len {
                return self.shift(k, axis, 1);
            }
            self.shift(k, axis, -(self.index[k] as isize));
        }
    }

    #[inline]
    fn shift(&mut self, k: usize, axis: &Axis, by: isize) {
        self.index[k] = self.index[k].wrapping_add_signed(by);
        self.from += by * axis.from;
        self.to += by * axis.to;
    }
}

/// # Safety
/// As for [`any_line`], with a width of `W`.
unsafe fn line<const W: usize>(isa: Isa, source: *const u8, out: *mut u8, axis: Axis) {
    let w = W as isize;
    isa.run(
        #[inline(always)]
        // SAFETY: passed on from the caller. Constant steps only let the compiler vectorise.
        || unsafe {
            match (axis.from, axis.to == w) {
                (0, true) => any_line(source, out, Axis { from: 0, to: w, ..axis }, W),
                (from, true) if from == -w => {
                    any_line(source, out, Axis { from: -w, to: w, ..axis }, W)
                }
                _ => any_line(source, out, axis, W),
            }
        },
    );
}

/// # Safety
/// `axis.len` elements are readable from `source` and writable from `out`, at the axis' steps.
#[inline(always)]
unsafe fn any_line(source: *const u8, out: *mut u8, axis: Axis, width: usize) {
    if axis.from == width as isize && axis.to == axis.from {
        // SAFETY: the elements are adjacent on both sides.
        return unsafe { out.copy_from_nonoverlapping(source, axis.len * width) };
    }
    for i in 0..axis.len as isize {
        // SAFETY: element `i` exists on both sides.
        unsafe {
            out.offset(i * axis.to).copy_from_nonoverlapping(source.offset(i * axis.from), width)
        };
    }
}
