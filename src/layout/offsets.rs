//! Visiting a layout's positions in row-major order.

use super::{Axes, Layout};

/// The position of each element of a layout, the last axis varying fastest.
#[derive(Clone, Debug)]
pub(crate) struct Offsets {
    /// Innermost first: the index, length and stride of each axis.
    axes: Axes<(usize, usize, isize)>,
    next: usize,
    remaining: usize,
}

impl Layout {
    pub(crate) fn offsets(&self) -> Offsets {
        self.outer_offsets(self.rank())
    }

    /// The positions reached by the first `rank` axes alone. None if the layout is empty.
    pub(crate) fn outer_offsets(&self, rank: usize) -> Offsets {
        let mut axes: Axes<_> =
            self.axes().take(rank).map(|(extent, stride)| (0, extent, stride)).collect();
        axes.reverse();
        let remaining = if self.is_empty() { 0 } else { self.shape[..rank].iter().product() };
        Offsets { axes, next: self.offset, remaining }
    }
}

impl Iterator for Offsets {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        self.remaining = self.remaining.checked_sub(1)?;
        let position = self.next;
        for (index, extent, stride) in &mut self.axes {
            if *index + 1 < *extent {
                *index += 1;
                self.next = self.next.wrapping_add_signed(*stride);
                break;
            }
            self.next = self.next.wrapping_add_signed(-(*index as isize * *stride));
            *index = 0;
        }
        Some(position)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.remaining, Some(self.remaining))
    }
}

impl ExactSizeIterator for Offsets {}
