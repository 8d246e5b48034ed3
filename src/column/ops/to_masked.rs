//! Which rows of a column are null, for a result that keeps them aside.

use std::ops::Range;

use arrow_buffer::{BooleanBuffer, NullBuffer};

use crate::column::fault::Outcome;
use crate::column::input::ResolvedColumn;
use crate::column::schema::Encoding;
use crate::column::walk::{Place, Run};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::Result;
use crate::kernel::{Isa, Out, bits};
use crate::memory::{Request, scope};
use crate::tensor::{Options, Tensor, move_bytes};

impl ResolvedColumn {
    /// `None` if no row is null. A single chunk's own bitmap is shared, and not copied.
    pub(crate) fn row_nulls(&self, options: &Options) -> Result<Option<NullBuffer>> {
        let (chunks, step) = (self.input().chunks(), options.for_step());
        if !self.is_away() && chunks.iter().all(|chunk| has_own_nulls(chunk.rows())) {
            match chunks {
                [only] => return only.node().to_nulls(),
                _ if !chunks.iter().any(|chunk| chunk.node().may_have_nulls()) => return Ok(None),
                _ => {}
            }
        }
        let bits = move_bytes(self.valid_rows(options)?.pack_bits(&step)?, Device::Cpu, &step)?;
        let nulls = NullBuffer::new(BooleanBuffer::new(bits.into_arrow()?, 0, self.input().len()));
        Ok(Some(nulls).filter(|nulls| nulls.null_count() > 0))
    }

    /// One bool for each row, which is false for a null. It is on the column's GPU if kernels serve there,
    /// and else on the host.
    pub(crate) fn valid_rows(&self, options: &Options) -> Result<Tensor> {
        let rows = [self.input().len()];
        #[cfg(feature = "cuda")]
        if rows[0] > 0
            && let Some(flags) = crate::column::cuda::row_validity(self, options)?
        {
            return Ok(flags);
        }
        if self.is_away() {
            return self.fetched(false, options)?.valid_rows(options);
        }
        let flags = scope::allocate(&Request::new(&rows, DType::Bool, Device::Cpu)?, None, None)?;
        let write = |out: &mut Out<'_>| {
            self.for_each_part(&self.all(), |chunk, rows| push_rows(chunk.rows(), rows, out))
        };
        Tensor::row_major(flags.fill(write)?, DType::Bool, &rows)
    }
}

/// Whether the outermost array's bitmap alone says which rows are null.
fn has_own_nulls(place: Place<'_>) -> bool {
    match place.level() {
        Some(level) => level.child.axis() > 0 && !level.has_parts(),
        None => place.leaf().encoding != Encoding::Null,
    }
}

/// Appends 1 for each of `slots` that is a valid row, and 0 for each null.
fn push_rows(place: Place<'_>, slots: Range<usize>, out: &mut Out<'_>) -> Outcome {
    match (place.level(), place.node().nulls()) {
        (_, None) if has_own_nulls(place) => out.push_byte(1, slots.len()),
        (_, Some(nulls)) if has_own_nulls(place) => {
            bits::unpack(Isa::best(), nulls.bits, nulls.offset + slots.start, slots.len(), out);
        }
        (None, _) => out.push_byte(0, slots.len()),
        // A slot of the level below is still a whole row.
        (Some(level), _) if level.child.axis() == 0 => level.runs(slots, &[], &mut |run| {
            match run {
                Run::Null(slots) => out.push_byte(0, slots.len()),
                Run::Sparse(_) => out.push_byte(1, 1),
                Run::Child(slots) => push_rows(level.child, slots, out)?,
                Run::Repeat { child, count } => {
                    push_rows(level.child, child..child + 1, out)?;
                    out.repeat_since(out.position() - 1, count - 1);
                }
            }
            Ok(())
        })?,
        (Some(level), _) => out.extend(slots.map(|slot| [u8::from(!level.is_null(slot))])),
    }
    Ok(())
}
