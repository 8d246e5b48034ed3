//! A column's innermost values as elements of the type that was asked for.

use std::ops::Range;

use arrow_buffer::bit_iterator::BitSliceIterator;
use arrow_buffer::i256;
use arrow_schema::Field;
use bytemuck::pod_read_unaligned as read;

use super::chunk::{Chunk, Leaf, Outcome, Problem};
use super::plan::{Encoding, unsupported};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::kernel::cast::{self, Cast};
use crate::kernel::{self, Isa, Out, bits, fill};
use crate::tensor::Options;

/// Values that take two steps go through both in blocks of this many, which stay in the cache.
const BLOCK: usize = 1024;

#[derive(Clone, Debug)]
pub(crate) struct Conversion {
    /// `None` reads whether each value is there, and not what it is.
    encoding: Option<Encoding>,
    cast: Cast,
    /// One element of the result.
    fill: Option<Vec<u8>>,
    isa: Isa,
}

impl Conversion {
    pub(crate) fn new(field: &Field, encoding: Encoding, options: &Options) -> Result<Self> {
        let (from, isa) = (encoding.dtype(), Isa::best());
        let to = options.dtype.unwrap_or(from);
        if matches!(encoding, Encoding::Decimal { .. })
            && !options.dtype.is_some_and(DType::is_float)
        {
            return Err(unsupported(
                field,
                "decimals can only be rounded to floats; ask for a float `dtype`",
            ));
        }
        let from = if encoding == Encoding::Null { to } else { from };
        let cast = Cast::new(isa, from, to).ok_or_else(|| Error::UnsupportedCast {
            column: Some(field.name().clone()),
            from,
            to,
        })?;
        let encode = |fill| {
            cast::encode(fill, to).ok_or_else(|| Error::Fill {
                column: field.name().clone(),
                fill,
                dtype: to,
            })
        };
        Ok(Self {
            encoding: Some(encoding),
            cast,
            fill: options.fill.map(encode).transpose()?,
            isa,
        })
    }

    /// True for each value and false for each null.
    pub(crate) fn validity(encoding: Encoding) -> Self {
        let isa = Isa::best();
        let cast = Cast::new(isa, DType::Bool, DType::Bool).expect("a type converts to itself");
        Self {
            encoding: (encoding == Encoding::Null).then_some(encoding),
            cast,
            fill: Some(vec![0]),
            isa,
        }
    }

    pub(crate) fn dtype(&self) -> DType {
        self.cast.to
    }

    pub(crate) fn fill(&self) -> Option<&[u8]> {
        self.fill.as_deref()
    }

    pub(super) fn isa(&self) -> Isa {
        self.isa
    }

    /// The size of a stored value, if values are stored as a tensor's are.
    pub(super) fn stored_size(&self) -> Option<usize> {
        matches!(self.encoding, Some(Encoding::Plain(_))).then(|| self.cast.from.size())
    }

    /// Whether stored values are the result as they are. `arrow.bool8` may need its truths made 1.
    pub(super) fn is_identity(&self) -> bool {
        self.encoding == Some(Encoding::Plain(self.cast.to)) && self.cast.to != DType::Bool
    }

    /// The bytes that are moved for each byte of the result.
    pub(crate) fn weight(&self) -> usize {
        self.cast.from.size().div_ceil(self.cast.to.size())
    }

    /// Writes all of `out` with stored values, and tells whether all of them fit.
    pub(super) fn convert(&self, source: &[u8], out: &mut Out) -> bool {
        self.cast.run(source, out)
    }

    /// The bytes of `rows` of one value each, if they are the result as they lie, but for the nulls
    /// of the chunk's leaf, which the caller fills.
    #[inline]
    pub(crate) fn borrow<'a>(&self, chunk: &'a Chunk, rows: Range<usize>) -> Option<&'a [u8]> {
        let can_fill =
            chunk.leaf.nulls.is_none() || (self.fill.is_some() && chunk.levels.is_empty());
        (self.is_identity() && can_fill).then(|| chunk.dense_rows(rows, 1, self.cast.to.size()))?
    }

    /// Writes all of `out` in place of nulls that start at `slot`.
    pub(crate) fn nulls(&self, slot: usize, out: &mut Out) -> Outcome {
        let Some(value) = &self.fill else {
            return Problem::Null.at(slot);
        };
        fill::repeat(value, out);
        Ok(())
    }

    /// Writes all of `out`, which has room for the values in `slots`.
    pub(crate) fn read(&self, leaf: &Leaf, slots: Range<usize>, out: &mut Out) -> Outcome {
        let size = self.cast.to.size();
        assert_eq!(out.len(), slots.len() * size);
        match (self.encoding, &leaf.nulls) {
            _ if slots.is_empty() => {}
            (Some(Encoding::Null), _) => self.nulls(slots.start, out)?,
            (None, None) => fill::repeat(&[1], out),
            (None, Some(nulls)) => {
                bits::unpack(self.isa, nulls.validity(), nulls.offset() + slots.start, out)
            }
            (Some(Encoding::Plain(_)), None) => {
                self.cast(leaf, slots.start, leaf.bytes(slots, self.cast.from.size()), out)?
            }
            (Some(Encoding::Bits), None) if self.cast.to == DType::Bool => {
                bits::unpack(self.isa, &leaf.values, leaf.offset + slots.start, out);
            }
            (Some(encoding), _) => {
                for (start, out) in slots.step_by(BLOCK).zip(out.chunks_mut(BLOCK * size)) {
                    self.read_block(encoding, leaf, start..start + out.len() / size, out)?;
                }
            }
        }
        Ok(())
    }

    fn read_block(
        &self,
        encoding: Encoding,
        leaf: &Leaf,
        slots: Range<usize>,
        out: &mut Out,
    ) -> Outcome {
        if self.fill.is_none()
            && let Some(slot) = leaf.first_null(slots.clone())
        {
            return Problem::Null.at(slot);
        }
        let mut scratch = [std::mem::MaybeUninit::uninit(); BLOCK * size_of::<f64>()];
        let source = match encoding {
            Encoding::Bits => {
                let scratch = &mut scratch[..slots.len()];
                bits::unpack(self.isa, &leaf.values, leaf.offset + slots.start, scratch);
                // SAFETY: `unpack` writes every byte.
                unsafe { kernel::written(scratch) }
            }
            Encoding::Decimal { width, scale } => {
                let (values, scratch) = (
                    leaf.bytes(slots.clone(), width),
                    &mut scratch[..slots.len() * size_of::<f64>()],
                );
                for (value, out) in
                    values.chunks_exact(width).zip(scratch.chunks_exact_mut(size_of::<f64>()))
                {
                    kernel::write(&decimal_to_f64(value, scale).to_ne_bytes(), out);
                }
                // SAFETY: there was a value for each float.
                unsafe { kernel::written(scratch) }
            }
            _ => leaf.bytes(slots.clone(), self.cast.from.size()),
        };
        self.cast(leaf, slots.start, source, out)?;
        if let (Some(nulls), Some(value)) = (&leaf.nulls, &self.fill) {
            // SAFETY: a cast writes all of `out`.
            let out = unsafe { kernel::written_mut(out) };
            fill::over_nulls(self.isa, nulls.validity(), nulls.offset() + slots.start, value, out);
        }
        Ok(())
    }

    /// What lies under a null need not fit.
    #[inline]
    fn cast(&self, leaf: &Leaf, start: usize, source: &[u8], out: &mut Out) -> Outcome {
        if self.cast.run(source, out) {
            return Ok(());
        }
        let is_valid =
            |index| leaf.nulls.as_ref().is_none_or(|nulls| nulls.is_valid(start + index));
        match self.cast.first_misfit(source, is_valid) {
            Some((index, value)) => {
                Problem::Misfit { value, dtype: self.cast.to }.at(start + index)
            }
            None => Ok(()),
        }
    }
}

impl Leaf {
    #[inline]
    pub(crate) fn bytes(&self, slots: Range<usize>, width: usize) -> &[u8] {
        &self.values[(self.offset + slots.start) * width..(self.offset + slots.end) * width]
    }

    #[inline]
    pub(crate) fn first_null(&self, slots: Range<usize>) -> Option<usize> {
        let nulls = self.nulls.as_ref()?;
        let valid = match BitSliceIterator::new(
            nulls.validity(),
            nulls.offset() + slots.start,
            slots.len(),
        )
        .next()
        {
            Some((0, end)) => end,
            _ => 0,
        };
        (valid < slots.len()).then_some(slots.start + valid)
    }
}

/// The nearest float to a decimal of any width.
fn decimal_to_f64(bytes: &[u8], scale: i8) -> f64 {
    const POWERS: [f64; 23] = {
        let (mut powers, mut exponent) = ([1.0; 23], 1);
        while exponent < powers.len() {
            powers[exponent] = powers[exponent - 1] * 10.0;
            exponent += 1;
        }
        powers
    };
    let value = match bytes.len() {
        4 => i256::from_i128(read::<i32>(bytes).into()),
        8 => i256::from_i128(read::<i64>(bytes).into()),
        16 => i256::from_i128(read(bytes)),
        _ => i256::from_parts(read(&bytes[..16]), read(&bytes[16..])),
    };
    // With two exact operands there is one rounding. Otherwise the parser is the one to get it right.
    match (value.to_i128(), POWERS.get(usize::from(scale.unsigned_abs()))) {
        (Some(small), Some(power)) if small.unsigned_abs() <= 1 << 53 => {
            if scale < 0 {
                small as i64 as f64 * power
            } else {
                small as i64 as f64 / power
            }
        }
        _ => format!("{value}e{}", -i32::from(scale))
            .parse()
            .expect("digits and an exponent are a float"),
    }
}
