//! A column's innermost values as elements of the type that was asked for.

use std::convert::Infallible;
use std::mem::MaybeUninit;
use std::ops::Range;

use crate::array::Nulls;
use crate::column::fault::{Outcome, Problem};
use crate::column::schema::Encoding;
use crate::column::walk::Leaf;
use crate::dtype::DType;
use crate::kernel::cast::Cast;
use crate::kernel::{Isa, Out, bits, decimal, fill};

/// Values that take two steps go through both in blocks of this many bytes, which stay in the cache.
const SCRATCH: usize = 8192;
/// The number of values in a block of [`SCRATCH`] bytes, for the widest decoded type.
const BLOCK: usize = SCRATCH / size_of::<f64>();

#[derive(Clone, Copy)]
pub(super) struct Converter<'a> {
    pub(super) cast: Cast,
    pub(super) fill: Option<&'a [u8]>,
    pub(super) isa: Isa,
}

impl Converter<'_> {
    /// Appends the values in `slots`.
    #[inline]
    pub(super) fn read(&self, leaf: Leaf<'_>, slots: Range<usize>, out: &mut Out<'_>) -> Outcome {
        match (leaf.encoding, leaf.nulls()) {
            (Encoding::Plain(_), None) => self.cast(leaf, slots.start, leaf.bytes(slots), out),
            (Encoding::Bits, None) if self.cast.to == DType::Bool => {
                let (bitmap, offset) = leaf.bits(slots.start);
                bits::unpack(self.isa, bitmap, offset, slots.len(), out);
                Ok(())
            }
            _ => slots.clone().step_by(BLOCK).try_for_each(|start| {
                self.read_block(leaf, start..slots.end.min(start + BLOCK), out)
            }),
        }
    }

    fn read_block(&self, leaf: Leaf<'_>, mut slots: Range<usize>, out: &mut Out<'_>) -> Outcome {
        // Values before a null are cast first, so that the earliest fault is reported whatever the block size.
        let null = self.fill.is_none().then(|| leaf.first_null(slots.clone())).flatten();
        slots.end = null.unwrap_or(slots.end);
        let mut scratch = [MaybeUninit::uninit(); SCRATCH];
        let source = match leaf.encoding {
            Encoding::Bits => decode(&mut scratch[..slots.len()], |out| {
                let (bitmap, offset) = leaf.bits(slots.start);
                bits::unpack(self.isa, bitmap, offset, slots.len(), out);
            }),
            Encoding::Decimal { width, scale } => {
                let (bytes, to) = (leaf.bytes(slots.clone()), self.cast.to);
                let scratch = &mut scratch[..slots.len() * size_of::<f64>()];
                decode(scratch, |out| {
                    decimal::to_floats(self.isa, bytes, width.into(), scale, to, out)
                })
            }
            _ => leaf.bytes(slots.clone()),
        };
        let start = out.position();
        self.cast(leaf, slots.start, source, out)?;
        self.fill_nulls(leaf.nulls(), slots.start, out.since(start));
        null.map_or(Ok(()), |slot| Problem::Null.at(slot))
    }

    fn fill_nulls(&self, nulls: Option<Nulls<'_>>, first: usize, values: &mut [u8]) {
        if let Some((nulls, fill)) = nulls.zip(self.fill) {
            fill::over_nulls(self.isa, nulls.bits, nulls.offset + first, fill, values);
        }
    }

    /// Casts `source`, whose first value is slot `start`. A value under a null need not fit.
    #[inline]
    fn cast(&self, leaf: Leaf<'_>, start: usize, source: &[u8], out: &mut Out<'_>) -> Outcome {
        if self.cast.run(source, out) {
            return Ok(());
        }
        let is_valid = |index| leaf.nulls().is_none_or(|nulls| !nulls.is_null(start + index));
        match self.cast.first_misfit(source, is_valid) {
            Some((index, value)) => {
                Problem::Misfit { value, dtype: self.cast.to }.at(start + index)
            }
            None => Ok(()),
        }
    }

    /// Appends values that are stored like this, but for bits, which have a byte each. It tells whether all fit.
    pub(super) fn convert(&self, encoding: Encoding, source: &[u8], out: &mut Out<'_>) -> bool {
        let Encoding::Decimal { width, scale } = encoding else {
            return self.cast.run(source, out);
        };
        let (mut scratch, width) = ([MaybeUninit::uninit(); SCRATCH], usize::from(width));
        source.chunks(BLOCK * width).all(|source| {
            let scratch = &mut scratch[..source.len() / width * size_of::<f64>()];
            let to_floats = |out: &mut Out<'_>| {
                decimal::to_floats(self.isa, source, width, scale, self.cast.to, out)
            };
            self.cast.run(decode(scratch, to_floats), out)
        })
    }
}

/// Appends a 1 for each of `slots` that has a value, and a 0 for each null.
#[inline]
pub(super) fn validity(isa: Isa, leaf: Leaf<'_>, slots: Range<usize>, out: &mut Out<'_>) {
    match leaf.nulls() {
        None => out.push_byte(1, slots.len()),
        Some(nulls) => bits::unpack(isa, nulls.bits, nulls.offset + slots.start, slots.len(), out),
    }
}

fn decode(scratch: &mut [MaybeUninit<u8>], write: impl FnOnce(&mut Out<'_>)) -> &[u8] {
    let Ok(bytes) = Out::fill::<Infallible>(scratch, |out| {
        write(out);
        Ok(())
    });
    bytes
}
