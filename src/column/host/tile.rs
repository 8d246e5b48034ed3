//! Reading a tile of slots one level at a time, each in a loop of its own.
//!
//! A tile is gathered, then cast, checked and filled as a whole. Nothing here says what is wrong: `None` means a
//! fault or a layout that has no loop, and the caller then walks the same slots one by one with `rows.rs`.

use std::cell::RefCell;
use std::ops::Range;

use super::rows::Pass;
use super::values::Converter;
use crate::column::job::Content;
use crate::column::schema::{Encoding, Link};
use crate::column::walk::{Parts, Tree};
use crate::dtype::DType;
use crate::error::Error;
use crate::kernel::cast::Cast;
use crate::kernel::{Isa, Out, Scratch, bits, fill, gather};

/// The most spans in a tile, and the most values.
pub(super) const SPANS: usize = 1024;
pub(super) const VALUES: usize = 16 << 10;

/// Spans of `len` slots each, in the arrays at one depth of a [`Tree`].
#[derive(Default)]
pub(super) struct Spans {
    /// The first slot of each. They have been checked to lie in their arrays.
    pub(super) starts: Vec<usize>,
    /// The chunk of each, if the tree has many.
    pub(super) chunks: Vec<usize>,
    pub(super) len: usize,
}

/// Evaluates `$body` with `$part` as a function from a span's index to its part, compiled for each kind of tree.
macro_rules! with_parts {
    ($parts:expr, $spans:expr, $part:ident => $body:expr) => {
        match $parts {
            Parts::One(only) => {
                let $part = move |_: usize| only;
                $body
            }
            Parts::Many(all) => {
                let chunks = &$spans.chunks[..];
                let $part = move |index: usize| Parts::Many(all).of(chunks[index]);
                $body
            }
        }
    };
}

impl Spans {
    /// One span of one chunk.
    pub(super) fn set(&mut self, slots: Range<usize>) {
        self.starts.clear();
        self.chunks.clear();
        self.starts.push(slots.start);
        self.len = slots.len();
    }

    #[inline(always)]
    pub(super) fn chunk(&self, index: usize) -> usize {
        self.chunks.get(index).copied().unwrap_or(0)
    }

    fn slots(&self) -> usize {
        self.starts.len() * self.len
    }

    /// Appends `count` entries of `size` bytes from the start of each span.
    fn gather(&self, parts: Parts<'_>, size: usize, count: usize, out: &mut Out<'_>) {
        let starts = &self.starts[..];
        if let Parts::One((bytes, first)) = parts {
            return gather::take(
                Isa::best(),
                &bytes[first * size..],
                starts,
                size,
                count * size,
                out,
            );
        }
        let row = move |index: usize, _| {
            let (bytes, first) = parts.of(self.chunks[index]);
            &bytes[(first + starts[index]) * size..]
        };
        gather::rows(Isa::best(), row, starts.len(), count * size, out)
    }

    /// Appends a byte for each slot's bit.
    fn gather_bits(&self, parts: Parts<'_>, out: &mut Out<'_>) {
        let starts = &self.starts[..];
        with_parts!(parts, self, part => {
            let row = move |index: usize| (part(index).0, part(index).1 + starts[index]);
            gather::bits(Isa::best(), row, starts.len(), self.len, out)
        })
    }

    /// A byte for each slot that is 0 if it is null, unless none is. The outer `None` is a lack of memory.
    pub(super) fn validity<'s>(
        &self,
        tree: Tree<'_>,
        scratch: &'s mut Scratch,
    ) -> Option<Option<&'s [u8]>> {
        let Some(bitmaps) = tree.validity() else { return Some(None) };
        let flags = filled(scratch, self.slots(), |out| self.gather_bits(bitmaps, out))?;
        Some(flags.contains(&0).then_some(flags))
    }

    /// Copies `count` integers from the start of each span, where nothing else can write them. One that is
    /// negative becomes too large for any array.
    pub(super) fn integers(
        &self,
        (parts, dtype): (Parts<'_>, DType),
        count: usize,
        scratch: &mut Scratch,
        integers: &mut Vec<usize>,
    ) -> Option<()> {
        let (size, total) = (dtype.size(), self.starts.len() * count);
        let stored = match (parts, &self.starts[..]) {
            (Parts::One((bytes, first)), [start]) => {
                bytes.get((first + start) * size..)?.get(..count * size)?
            }
            _ => filled(scratch, total * size, |out| self.gather(parts, size, count, out))?,
        };
        integers.resize(total, 0);
        let is_wide = size_of::<usize>() == 8;
        let cast = Cast::new(Isa::best(), dtype, if is_wide { DType::U64 } else { DType::U32 })?;
        // The cast is called through a pointer, so the compiler cannot read the source again in place of this copy.
        let fits = Out::overwrite(bytemuck::cast_slice_mut(integers), |out| {
            std::hint::black_box(cast).run(stored, out)
        });
        (fits || is_wide).then_some(())
    }
}

pub(super) fn filled(
    scratch: &mut Scratch,
    len: usize,
    write: impl FnOnce(&mut Out<'_>),
) -> Option<&[u8]> {
    let write = |out: &mut Out<'_>| {
        write(out);
        Ok::<_, Error>(())
    };
    scratch.fill(len, write).ok()
}

/// Spans, and the memory that reading them takes.
#[derive(Default)]
pub(super) struct Tile {
    pub(super) spans: Spans,
    pub(super) integers: Vec<usize>,
    pub(super) stored: Scratch,
    pub(super) flags: Scratch,
    /// A byte for each value that is 0 if it lies under a null. Empty while none does.
    valid: Vec<u8>,
}

impl Tile {
    /// Lends one of the thread's tiles, since a short read would take longer to allocate one.
    pub(super) fn with<R>(work: impl FnOnce(&mut Self) -> R) -> R {
        thread_local! {
            static IDLE: RefCell<Vec<Tile>> = const { RefCell::new(Vec::new()) };
        }
        let mut tile =
            IDLE.try_with(|idle| idle.borrow_mut().pop()).ok().flatten().unwrap_or_default();
        let result = work(&mut tile);
        _ = IDLE.try_with(|idle| idle.borrow_mut().push(tile));
        result
    }

    /// Appends the values or the validity under the spans, which are not empty, or else nothing.
    pub(super) fn read(&mut self, pass: Pass<'_>, tree: Tree<'_>, out: &mut Out<'_>) -> Option<()> {
        self.read_from(pass, tree, None, out)
    }

    /// Like [`read`](Self::read). The innermost values may be given as they are `converted`.
    pub(super) fn read_from(
        &mut self,
        pass: Pass<'_>,
        mut tree: Tree<'_>,
        converted: Option<&[u8]>,
        out: &mut Out<'_>,
    ) -> Option<()> {
        let (start, mut fill) = (out.position(), None);
        let values = self.spans.slots() * pass.column.width(tree.place().axis());
        self.valid.clear();
        loop {
            let (axis, is_leaf) = (tree.place().axis(), tree.place().is_leaf());
            if !(is_leaf && converted.is_some()) && self.mark_nulls(tree, values)? {
                fill = Some(pass.fill(axis).filter(|_| values <= VALUES)?);
            }
            if is_leaf {
                break;
            }
            let (link, below) = tree.below()?;
            let size = pass.column.dims()[axis..below.place().axis()].iter().product();
            self.descend(tree, link, size, below)?;
            tree = below;
        }
        match converted {
            _ if pass.content == Content::Validity => {
                self.valid.resize(values, 1);
                return (tree.encoding() != Encoding::Null).then(|| out.push(&self.valid));
            }
            Some(bytes) => {
                self.spans.gather(Parts::One((bytes, 0)), pass.size(), self.spans.len, out)
            }
            None if self.convert(pass.converter(tree.encoding(), 0), tree, out) => {}
            None => {
                out.rewind(start);
                return None;
            }
        }
        if let Some(fill) = fill {
            let mut valid = [0; VALUES / 8];
            let valid = &mut valid[..values.div_ceil(8)];
            Out::overwrite(valid, |out| bits::pack(pass.isa, &self.valid, out));
            fill::over_nulls(pass.isa, valid, 0, fill, out.since(start));
        }
        Some(())
    }

    /// Notes which of the tile's `values` lie under the spans' null slots, and tells whether any does.
    fn mark_nulls(&mut self, tree: Tree<'_>, values: usize) -> Option<bool> {
        let Some(flags) = self.spans.validity(tree, &mut self.flags)? else { return Some(false) };
        self.valid.resize(values, 1);
        match values / flags.len() {
            1 => self.valid.iter_mut().zip(flags).for_each(|(valid, flag)| *valid &= flag),
            width => {
                let nulls = self.valid.chunks_exact_mut(width).zip(flags).filter(|it| *it.1 == 0);
                nulls.for_each(|(valid, _)| valid.fill(0));
            }
        }
        Some(true)
    }

    /// Replaces the spans by their children, of which each slot has to have `size`. One under a null gets the first.
    fn descend(&mut self, tree: Tree<'_>, link: Link, size: usize, below: Tree<'_>) -> Option<()> {
        let (Self { spans, integers, stored, valid, .. }, data) = (self, tree.data());
        let width = valid.len() / spans.slots();
        match link {
            Link::Fixed(own) if own == size => {
                let mut starts = std::mem::take(&mut spans.starts);
                with_parts!(data, spans, part => {
                    starts.iter_mut().enumerate().for_each(|(index, it)| *it = (part(index).1 + *it) * size)
                });
                (spans.starts, spans.len) = (starts, spans.len * size);
                return Some(());
            }
            Link::List(dtype) if spans.len == 1 => {
                spans.integers((data, dtype), 2, stored, integers)?;
                for (start, &[first, end]) in spans.starts.iter_mut().zip(integers.as_chunks().0) {
                    *start = if end.wrapping_sub(first) == size { first } else { usize::MAX };
                }
            }
            Link::Dictionary(dtype) => {
                spans.integers((data, dtype), spans.len, stored, integers)?;
                std::mem::swap(&mut spans.starts, integers);
                if spans.len > 1 && !spans.chunks.is_empty() {
                    integers.clear();
                    spans
                        .chunks
                        .iter()
                        .for_each(|&it| integers.extend(std::iter::repeat_n(it, spans.len)));
                    std::mem::swap(&mut spans.chunks, integers);
                }
            }
            _ => return None,
        }
        spans.len = size;
        let keep = |(start, &flag): (&mut usize, &u8)| *start &= usize::from(flag).wrapping_neg();
        match width {
            0 => {}
            1 => spans.starts.iter_mut().zip(&*valid).for_each(keep),
            // A null that lies deeper has not been marked yet, so a slot's first value tells.
            _ => spans.starts.iter_mut().zip(valid.iter().step_by(width)).for_each(keep),
        }
        let limit = |chunk| (below.len(chunk) + 1).saturating_sub(size);
        match below {
            Tree::One(_) => gather::are_below(Isa::best(), &spans.starts, limit(0)),
            Tree::Many(..) => spans
                .starts
                .iter()
                .zip(&spans.chunks)
                .fold(true, |all, (&it, &chunk)| all & (it < limit(chunk))),
        }
        .then_some(())
    }

    /// Appends the spans of the innermost values, and tells whether all fit, even those under a null.
    fn convert(&mut self, converter: Converter<'_>, tree: Tree<'_>, out: &mut Out<'_>) -> bool {
        let (Self { spans, stored, .. }, data, encoding) = (self, tree.data(), tree.encoding());
        let (size, is_ready) = match encoding {
            Encoding::Null => return false,
            Encoding::Decimal { width, .. } => (width.into(), false),
            Encoding::Bits => (1, converter.cast.to == DType::Bool),
            Encoding::Plain(dtype) => (dtype.size(), converter.cast.is_identity()),
        };
        let gather = |out: &mut Out<'_>| match encoding {
            Encoding::Bits => spans.gather_bits(data, out),
            _ => spans.gather(data, size, spans.len, out),
        };
        if is_ready {
            gather(out);
            return true;
        }
        filled(stored, spans.slots() * size, gather)
            .is_some_and(|it| converter.convert(encoding, it, out))
    }
}
