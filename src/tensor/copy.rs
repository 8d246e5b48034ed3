//! Copying a tensor into row-major order, and casting it on the way.

use super::{Options, Tensor};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{CopyReason, Error, Result};
use crate::kernel::cast::Cast;
use crate::kernel::{Isa, Out};
use crate::layout::Layout;
use crate::memory::{Block, DeviceBuffer, Request, scope};

/// A strided tensor is cast in pieces of at most this many elements, gathered in the cache.
const PIECE: usize = 1 << 15;

impl Tensor {
    /// The elements adjacent, aligned and in row-major order: this tensor if they are, else a copy.
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// let matrix = Tensor::from_vec(vec![1, 2, 3, 4], &[2, 2])?;
    /// assert_eq!(matrix.contiguous()?.host_ptr(), matrix.host_ptr());
    /// assert_eq!(matrix.permute(&[1, 0])?.contiguous()?.as_slice::<i32>()?, [1, 3, 2, 4]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If a copy is needed, and there is no memory for it or its device cannot be read.
    pub fn contiguous(&self) -> Result<Self> {
        self.contiguous_with(&Options::new())
    }

    /// Like [`contiguous`](Self::contiguous), and can also cast, force or forbid the copy, and
    /// choose its allocator.
    ///
    /// ```
    /// use arrow_device::{DType, Options, Tensor};
    ///
    /// let to_bytes = Options::new().dtype(DType::U8);
    /// let small = Tensor::from(vec![1_i64, 255]).contiguous_with(&to_bytes)?;
    /// assert_eq!(small.as_slice::<u8>()?, [1, 255]);
    /// assert!(Tensor::from(vec![256_i64]).contiguous_with(&to_bytes).is_err());
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Error::Cast`] for a value that does not fit, and [`Error::UnsupportedCast`] for types
    ///   without a conversion.
    /// - [`Error::CopyRequired`] if the options forbid a copy that is needed.
    /// - Those of [`contiguous`](Self::contiguous).
    pub fn contiguous_with(&self, options: &Options) -> Result<Self> {
        let dtype = options.dtype.unwrap_or(self.dtype);
        let obstacle = if dtype == self.dtype { self.obstacle() } else { Some(CopyReason::Cast) };
        if !options.copy.decide(obstacle)? {
            return Ok(self.clone());
        }
        // A copy of pinned or managed memory is ordinary, unless an allocator says otherwise.
        self.copy_to(self.device().or_cpu(), options)
    }

    /// Room for this tensor's elements as `dtype`.
    pub(super) fn allocate(
        &self,
        device: Device,
        dtype: DType,
        options: &Options,
    ) -> Result<Block> {
        self.allocate_result(&Request::new(self.shape(), dtype, device)?, options)
    }

    /// Memory for something that is computed from this tensor, whose allocator it inherits.
    pub(crate) fn allocate_result(&self, request: &Request, options: &Options) -> Result<Block> {
        scope::allocate(request, options.allocator.as_ref(), self.buffer.allocator())
    }

    /// The row-major bytes of a host tensor, on another device that the host can write.
    pub(super) fn copy_on_host(
        &self,
        device: Device,
        dtype: DType,
        options: &Options,
    ) -> Result<DeviceBuffer> {
        let cast = self.cast_to(dtype)?;
        self.allocate(device, dtype, options)?.fill(|out| match &cast {
            Some(cast) => self.cast_into(cast, out),
            None => self.gather(&self.layout, out),
        })
    }

    /// What keeps the elements from being one typed slice.
    pub(crate) fn obstacle(&self) -> Option<CopyReason> {
        match (self.is_contiguous(), self.is_aligned()) {
            (false, _) => Some(CopyReason::NotContiguous),
            (_, false) => Some(CopyReason::Misaligned),
            _ => None,
        }
    }

    pub(super) fn cast_to(&self, to: DType) -> Result<Option<Cast>> {
        let from = self.dtype;
        let cast = || {
            Cast::new(Isa::best(), from, to).ok_or(Error::UnsupportedCast {
                column: None,
                from,
                to,
            })
        };
        (from != to).then(cast).transpose()
    }

    /// Calls `visit` with consecutive pieces of the elements in row-major order, and the index of
    /// each piece's first. This reads a strided tensor without a copy of all of it.
    pub(crate) fn for_each_piece(
        &self,
        visit: &mut dyn FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        if self.is_contiguous() {
            return visit(0, self.bytes()?);
        }
        let mut scratch = Box::new_uninit_slice(self.len().min(PIECE) * self.dtype.size());
        let mut start = 0;
        pieces(&self.layout, PIECE, &mut |part| {
            let scratch = &mut scratch[..part.len() * self.dtype.size()];
            visit(start, Out::fill(scratch, |out| self.gather(part, out))?)?;
            start += part.len();
            Ok(())
        })
    }

    fn cast_into(&self, cast: &Cast, out: &mut Out<'_>) -> Result<()> {
        let from = cast.from.size();
        let row_len: usize = self.shape().iter().skip(1).product();
        let convert = |start: usize, source: &[u8], out: &mut Out<'_>| {
            let misfit = (!cast.run(source, out)).then(|| cast.first_misfit(source, |_| true));
            misfit.flatten().map_or(Ok(()), |(index, value)| {
                let row = (start + index) / row_len;
                Err(Error::Cast { column: None, row, value, dtype: cast.to })
            })
        };
        if let Ok(source) = self.bytes() {
            return out.share_rows(self.len(), 1, |range, out| {
                convert(range.start, &source[range.start * from..range.end * from], out)
            });
        }
        out.share_rows(self.shape()[0], 1, |rows, out| {
            self.slice(0, rows.clone(), 1)?.for_each_piece(&mut |start, source| {
                convert(rows.start * row_len + start, source, out)
            })
        })
    }
}

/// Cuts `layout` into consecutive parts of at most `most` elements.
pub(super) fn pieces(
    layout: &Layout,
    most: usize,
    visit: &mut dyn FnMut(&Layout) -> Result<()>,
) -> Result<()> {
    if layout.len() <= most {
        return visit(layout);
    }
    let rows = layout.shape()[0];
    match most / (layout.len() / rows) {
        0 => (0..rows).try_for_each(|row| pieces(&layout.select(0, row)?, most, visit)),
        step => (0..rows)
            .step_by(step)
            .try_for_each(|row| visit(&layout.slice(0, row..rows.min(row + step), 1)?)),
    }
}
