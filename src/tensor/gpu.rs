//! Copying, casting, packing and unpadding tensors on the GPU where they are.
//!
//! A function returns `None` if that device cannot run our kernels, and the host has to do the work.

use super::{Options, Tensor};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::kernel::cuda::arguments::{GpuAxis, GpuBitmap, GpuBits, GpuCast, GpuMask, GpuStrided};
use crate::kernel::cuda::typed::{self, GpuType};
use crate::kernel::cuda::{
    self as kernels, BITS_PER_THREAD, Family, LINE_BYTES, LINES, SPAN, THREADS, team_shift,
};
use crate::layout::Axes;
use crate::memory::cuda::{Launch, Report, staging};
use crate::memory::{Block, DeviceBuffer, Request};

impl Tensor {
    /// The row-major bytes as `dtype`, on the same device. The tensor has elements. It waits only if a
    /// value might not fit.
    pub(super) fn copy_on_gpu(
        &self,
        dtype: DType,
        options: &Options,
    ) -> Result<Option<DeviceBuffer>> {
        let on_host = self.cast_to(dtype)?;
        let cast =
            on_host.map_or_else(|| GpuCast::raw(dtype.size()), |_| GpuCast::new(self.dtype, dtype));
        if let Some(done) = cast.map_or(Ok(None), |cast| self.copy_typed(cast, dtype, options))? {
            return Ok(Some(done));
        }
        let Some(mut launch) =
            Launch::over(Family::General, &[&self.buffer], options.stream.as_ref())?
        else {
            return Ok(None);
        };
        let (buffer, target) = launch.fill(self.allocate(self.device(), dtype, options)?);
        let cast = on_host.and_then(|_| GpuCast::new(self.dtype, dtype));
        let (Some(position), Some(on_host)) = (self.copy(launch, cast, target)?.read()?.0, on_host)
        else {
            return Ok(Some(buffer));
        };
        let element = self.fetch_element(position, options)?;
        let Some((_, value)) = on_host.first_misfit(element.bytes()?, |_| true) else {
            return Ok(None);
        };
        let row = position / self.shape().iter().skip(1).product::<usize>();
        Err(Error::Cast { column: None, row, value, dtype })
    }

    /// The same for adjacent elements, and for a transposed matrix without a cast. `None` also if a value does not fit.
    fn copy_typed(
        &self,
        cast: GpuCast,
        dtype: DType,
        options: &Options,
    ) -> Result<Option<DeviceBuffer>> {
        let (Some([from, to]), size) = (GpuType::of_cast(&cast), self.dtype.size()) else {
            return Ok(None);
        };
        let axes = self.layout.merged();
        let family = match axes[..] {
            [(_, 1)] => Family::Casts,
            [(_, 1), (_, 1..)] if from == to => Family::Matrices,
            _ => return Ok(None),
        };
        let Some(mut launch) = Launch::over(family, &[&self.buffer], options.stream.as_ref())?
        else {
            return Ok(None);
        };
        if cast.can_fail() {
            launch = launch.with_report();
        }
        let source = launch.read(&self.buffer) + (self.layout.offset() * size) as u64;
        // The allocator is asked only once, unless its block is misaligned.
        let plan = |target| match axes[..] {
            [(rows, _), (width, pitch)] if width <= typed::tile_segments(size) => {
                let column = |it| from.source(source + (it * pitch as usize * size) as u64);
                typed::join(
                    &(0..width).map(column).collect::<Option<Vec<_>>>()?,
                    rows,
                    to,
                    target,
                    width,
                )
            }
            [(width, _), (rows, pitch)] => {
                typed::split(size, [source, target], [rows, width], pitch as usize)
            }
            _ => typed::cast([from, to], source, target, self.len()),
        };
        if plan(0).is_none() {
            return Ok(None);
        }
        let (buffer, target) = launch.fill(self.allocate(self.device(), dtype, options)?);
        let Some(copy) = plan(target) else { return Ok(None) };
        // SAFETY: each reads this tensor's elements, and writes as many into the buffer. Only a cast that can fail uses the report.
        Ok(unsafe { launch.run_typed(&[copy], cast.can_fail()) }?.then_some(buffer))
    }

    /// Whether a tensor of bytes holds only 0 and 1.
    pub(crate) fn is_boolean_on_gpu(&self, options: &Options) -> Result<Option<bool>> {
        let launch = Launch::over(Family::General, &[&self.buffer], options.stream.as_ref())?;
        let check = |launch| self.copy(launch, GpuCast::new(DType::U8, DType::Bool), 0)?.read();
        Ok(launch.map(check).transpose()?.map(|(fault, _)| fault.is_none()))
    }

    /// The element at this position in row-major order, on the host.
    pub(crate) fn fetch_element(&self, position: usize, options: &Options) -> Result<Self> {
        let (mut element, mut rest) = (self.clone(), position);
        for (axis, &extent) in self.shape().iter().enumerate().rev() {
            (element, rest) = (element.select(axis, rest % extent)?, rest / extent);
        }
        element.to_device_with(Device::Cpu, &options.for_step())
    }

    /// `target` is a buffer that the launch fills with all elements, or 0 for only checking them.
    fn copy(&self, mut launch: Launch, cast: Option<GpuCast>, target: u64) -> Result<Report> {
        let size = self.dtype.size();
        // An element of an odd size is moved as several smaller ones.
        let part = if cast.is_some() { size } else { 1 << size.trailing_zeros().min(4) };
        let cast = cast.or(GpuCast::raw(part)).expect("the part is a power of two");
        if cast.can_fail() {
            launch = launch.with_report();
        }
        let mut axes = self.axes(part);
        let (last, result_size) = (axes[axes.len() - 1], (cast.to.size as u64) << cast.is_pair);
        let is_long = |axis: &GpuAxis| axis.extent >= 8;
        let adjacent = axes.iter().rposition(|axis| axis.stride == part as u64 && is_long(axis));
        let along = adjacent.filter(|&it| it + 1 < axes.len() && is_long(&last) && target != 0);
        let runs: u64 = axes[..axes.len() - 1].iter().map(|axis| axis.extent).product();
        let shift = team_shift(last.extent as usize, cast.thread_share(last.stride == part as u64));
        let (kernel, threads) = match along {
            None => (kernels::COPY_STRIDED, u128::from(runs) << shift),
            Some(along) => {
                let along = axes.remove(along);
                axes.insert(axes.len() - 1, along);
                let tiles = along.extent.div_ceil(LINE_BYTES as u64 / result_size)
                    * last.extent.div_ceil(LINES as u64);
                (kernels::TRANSPOSE, u128::from(runs / along.extent * tiles) * THREADS as u128)
            }
        };
        let job = GpuStrided {
            target,
            count: runs,
            team_shift: shift,
            cast,
            ..self.describe(&mut launch, &axes)
        };
        // SAFETY: the axes reach this tensor's elements in the source, and each element once in a
        // row-major result, which is the target. Only a cast that can fail uses the report.
        launch.run(|queue| unsafe {
            queue.push(kernel, threads, &GpuStrided { report: queue.table, ..job })
        })
    }

    /// One bit for each element of a `bool` tensor, in row-major order.
    pub(super) fn pack_on_gpu(&self, options: &Options) -> Result<Option<DeviceBuffer>> {
        let Some(mut launch) =
            Launch::over(Family::General, &[&self.buffer], options.stream.as_ref())?
        else {
            return Ok(None);
        };
        let request = Request::bytes(self.len().div_ceil(8), self.device())?;
        let (bits, target) = launch.fill(self.allocate_result(&request, options)?);
        let job = GpuStrided {
            target,
            count: self.len() as u64,
            ..self.describe(&mut launch, &self.axes(1))
        };
        // SAFETY: it reads `count` elements along the tensor's axes, and writes a bit for each.
        launch.run(|queue| unsafe { queue.push(kernels::PACK_BITS, bits.len() as u128, &job) })?;
        Ok(Some(bits))
    }

    /// At least one axis, which together reach every `part` of every element.
    fn axes(&self, part: usize) -> Axes<GpuAxis> {
        let size = self.dtype.size();
        let merged = self
            .layout
            .merged()
            .into_iter()
            .map(|(extent, stride)| (extent, stride * size as isize));
        let mut axes: Axes<(usize, isize)> = merged.collect();
        match axes.last_mut() {
            Some(last) if last.1 == size as isize => {
                *last = (last.0 * (size / part), part as isize)
            }
            Some(_) if part == size => {}
            _ => axes.push((size / part, part as isize)),
        }
        let mut result_stride: u64 = axes.iter().map(|axis| axis.0 as u64).product();
        let axis = |(extent, stride): (usize, isize)| {
            result_stride /= extent as u64;
            GpuAxis { extent: extent as u64, stride: stride as u64, result_stride }
        };
        axes.into_iter().map(axis).collect()
    }

    fn describe(&self, launch: &mut Launch, axes: &[GpuAxis]) -> GpuStrided {
        let source = launch.read(&self.buffer) + (self.layout.offset() * self.dtype.size()) as u64;
        let mut job = GpuStrided { source, rank: axes.len() as u64, ..GpuStrided::default() };
        job.axes[..axes.len()].copy_from_slice(axes);
        job
    }

    /// The items `self[i, j]` for which `mask[i, j]` is true, and where each row's start. Both tensors
    /// are contiguous and on one device, and the mask has elements.
    pub(crate) fn unpad_on_gpu(&self, mask: &Self, options: &Options) -> Result<Option<[Self; 2]>> {
        assert!(self.is_contiguous() && mask.is_contiguous() && mask.dtype.size() == 1);
        assert!(self.shape().get(..2) == Some(mask.shape()) && !mask.is_empty());
        let device = self.device();
        let launch = || {
            Launch::over(Family::General, &[&self.buffer, &mask.buffer], options.stream.as_ref())
        };
        let (Some(counting), Some(mut copying), Device::Cuda(ordinal)) =
            (launch()?, launch()?, device)
        else {
            return Ok(None);
        };
        let (mut counting, spans) = (counting.with_report(), mask.len().div_ceil(SPAN));
        let (flags, source) = (mask.clone().into_span(), self.clone().into_span());
        let (sums, address) = counting.fill(staging::on_device(ordinal, 8 * spans)?);
        let job = GpuMask {
            flags: counting.read(&flags),
            count: mask.len() as u64,
            length: mask.shape()[1] as u64,
            sums: address,
            spans: spans as u64,
            ..GpuMask::default()
        };
        // SAFETY: they read `count` flags, and write one sum for each span and then the report.
        let report = counting.run(|queue| unsafe {
            queue.push(kernels::COUNT_FLAGS, (spans * THREADS) as u128, &job)?;
            queue.push(kernels::SUM_SPANS, THREADS as u128, &GpuMask { report: queue.table, ..job })
        })?;
        let kept = report.read()?.0.expect("the kernel has written the count");

        let shape = [&[kept], &self.shape()[2..]].concat();
        let (rows, item_bytes) = ([mask.shape()[0] + 1], source.len() / mask.len());
        let dtype = if i32::try_from(kept).is_ok() { DType::I32 } else { DType::I64 };
        let allocate = |shape: &[usize], dtype| -> Result<Block> {
            self.allocate_result(&Request::new(shape, dtype, device)?, options)
        };
        let (values, target) = copying.fill(allocate(&shape, self.dtype)?);
        let (offsets, address) = copying.fill(allocate(&rows, dtype)?);
        let shares = (item_bytes / 32).clamp(1, SPAN);
        let job = GpuMask {
            flags: copying.read(&flags),
            sums: copying.read(&sums),
            source: copying.read(&source),
            item_bytes: item_bytes as u64,
            target,
            kept: kept as u64,
            offsets: address,
            offset_size: dtype.size() as u64,
            shares: shares as u64,
            team_shift: team_shift(item_bytes, 64).min(THREADS.ilog2().into()),
            ..job
        };
        let threads = spans as u128 * (shares * THREADS) as u128;
        // SAFETY: it reads the flags, the sums and an item for each flag. It writes at most `kept` items,
        // and one offset more than there are rows.
        copying.run(|queue| unsafe { queue.push(kernels::UNPAD, threads, &job) })?;
        Ok(Some([
            Self::row_major(values, self.dtype, &shape)?,
            Self::row_major(offsets, dtype, &rows)?,
        ]))
    }
}

/// The number of set bits among `count` of a bitmap's, from the bit `offset` on.
pub(crate) fn count_bits(
    bitmap: &DeviceBuffer,
    offset: usize,
    count: usize,
) -> Result<Option<usize>> {
    let Some(launch) = Launch::over(Family::General, &[bitmap], None)? else { return Ok(None) };
    let mut launch = launch.with_report().with_counts(1);
    let (address, blocks) =
        (launch.read(bitmap), (offset + count).div_ceil(THREADS * BITS_PER_THREAD));
    let (bitmap, count) = (GpuBitmap { address, offset: offset as u64 }, count as u64);
    // SAFETY: the buffer has these bits, and the report has a count after its fault.
    let report = launch.run(|queue| unsafe {
        queue.push(
            kernels::COUNT_BITS,
            (blocks * THREADS) as u128,
            &GpuBits { report: queue.table + 8, count, bitmap },
        )
    })?;
    Ok(Some(report.read()?.1[0]))
}
