//! Running kernels over buffers.

use std::sync::Arc;

use bytemuck::Pod;

use super::queue::{Uses, queue};
use super::staging;
use super::transfer::Transfer;
use crate::cuda::{self, Module, Stream};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernel::cuda::typed::Call;
use crate::kernel::cuda::{Family, Kernel, NONE, THREADS};
use crate::memory::{Block, DeviceBuffer};

/// Has the driver compile all of the crate's kernels for a GPU now, which otherwise happens in parts as they are needed.
/// If it refuses them, copies still work but go by way of the host, and only this call says so.
///
/// Needs feature `cuda`.
///
/// ```
/// if let Err(reason) = arrow_device::load_cuda_kernels(0) {
///     println!("nothing will be converted on the first GPU: {reason}");
/// }
/// ```
///
/// # Errors
/// [`Error::KernelsRefused`] with the driver's log, or those of [`cuda::context`].
pub fn load_cuda_kernels(ordinal: u32) -> Result<()> {
    Family::ALL.iter().try_for_each(|family| Module::get(ordinal, family.ptx()).map(drop))
}

/// Kernels that are about to be queued: the buffers that they use, and a table for them to read.
///
/// The table starts with their report, whose first word is the lowest fault.
pub(crate) struct Launch {
    stream: Arc<Stream>,
    is_chosen: bool,
    module: &'static Module,
    table: Vec<u64>,
    report_len: usize,
    reads: Vec<DeviceBuffer>,
    fills: Vec<DeviceBuffer>,
    overwrites: Vec<DeviceBuffer>,
}

impl Launch {
    /// On `stream`, or else on the current one of a library whose tensor is read, or else on our own. `None` if the
    /// device, or that stream's context, cannot run these kernels.
    pub(crate) fn new(
        family: Family,
        device: Device,
        stream: Option<&Arc<Stream>>,
    ) -> Result<Option<Self>> {
        let Device::Cuda(ordinal) = device else { return Ok(None) };
        let is_chosen = stream.is_some()
            || cuda::scoped_stream().is_some_and(|it| cuda::ordinal(&it) == ordinal);
        let stream = Transfer::stream(device, device, stream)?;
        if !cuda::is_primary(&stream) {
            return Ok(None);
        }
        let (table, reads, fills, overwrites) = Default::default();
        match Module::get(ordinal, family.ptx()) {
            Err(Error::KernelsRefused { .. }) => Ok(None),
            module => Ok(Some(Self {
                stream,
                is_chosen,
                module: module?,
                table,
                report_len: 0,
                reads,
                fills,
                overwrites,
            })),
        }
    }

    /// A launch on the device of these buffers, if the kernels can reach them all.
    pub(crate) fn over(
        family: Family,
        buffers: &[&DeviceBuffer],
        stream: Option<&Arc<Stream>>,
    ) -> Result<Option<Self>> {
        if buffers.iter().all(|it| it.suits_kernels()) {
            Self::new(family, buffers[0].device(), stream)
        } else {
            Ok(None)
        }
    }

    /// Gives the kernels a report, of a fault alone. It has to come before any `push`.
    pub(crate) fn with_report(self) -> Self {
        assert!(self.table.is_empty());
        Self { table: vec![NONE], report_len: 1, ..self }
    }

    /// Adds this many counts to the report, which start at 0. It has to come before any `push`.
    pub(crate) fn with_counts(mut self, counts: usize) -> Self {
        assert!(self.table.len() == 1 && self.report_len == 1);
        self.table.resize(1 + counts, 0);
        Self { report_len: 1 + counts, ..self }
    }

    /// Appends to the table, and returns the offset in bytes.
    pub(crate) fn push<T: Pod>(&mut self, entries: &[T]) -> u64 {
        let offset = size_of_val(&self.table[..]);
        self.table.extend_from_slice(bytemuck::cast_slice(entries));
        offset as u64
    }

    /// The address of a buffer that the kernels read.
    pub(crate) fn read(&mut self, buffer: &DeviceBuffer) -> u64 {
        let device = self.device();
        note(&mut self.reads, buffer, device)
    }

    /// The address of a buffer that exists already, and that the kernels write.
    pub(crate) fn overwrite(&mut self, buffer: &DeviceBuffer) -> u64 {
        let device = self.device();
        note(&mut self.overwrites, buffer, device)
    }

    /// A new buffer that the kernels write, and its address.
    pub(crate) fn fill(&mut self, block: Block) -> (DeviceBuffer, u64) {
        let device = self.device();
        assert_eq!(block.device(), device);
        // SAFETY: the host cannot refer to a GPU's bytes. It sees them only in a copy that the driver
        // writes, so even one that no kernel has written is initialised there.
        let buffer = unsafe { block.assume_init() };
        let address = note(&mut self.fills, &buffer, device);
        (buffer, address)
    }

    pub(crate) fn device(&self) -> Device {
        Device::Cuda(cuda::ordinal(&self.stream))
    }

    /// Queues typed kernels. If they `can_fail`, it waits for them and tells whether none did.
    ///
    /// # Safety
    /// As for [`Queue::push`]. The launch has a report if they can fail.
    pub(crate) unsafe fn run_typed(self, calls: &[Call], can_fail: bool) -> Result<bool> {
        // SAFETY: a call has its own kernel's argument, and the caller vouches for the rest.
        let push = |queue: &Queue<'_>, it: &Call| unsafe {
            queue.push_named(&it.name, it.threads, &it.argument(queue.table))
        };
        let report = self.run(|queue| calls.iter().try_for_each(|it| push(queue, it)))?;
        Ok(!can_fail || report.read()?.0.is_none())
    }

    /// Uploads the table, and lets `kernels` queue their work. It does not wait for them.
    pub(crate) fn run(mut self, kernels: impl FnOnce(&Queue<'_>) -> Result<()>) -> Result<Report> {
        if !self.is_chosen {
            let theirs = self
                .reads
                .iter()
                .chain(&self.overwrites)
                .find_map(|it| it.fence()?.owners_stream());
            self.stream = theirs.unwrap_or(self.stream);
        }
        let (mut address, mut words) = (0, None);
        if !self.table.is_empty() {
            let bytes: &[u8] = bytemuck::cast_slice(&self.table);
            let block = staging::on_device(cuda::ordinal(&self.stream), bytes.len())?;
            let mut upload = Transfer::new(block, Arc::clone(&self.stream));
            upload.push_with(bytes.len(), |out| out.push_large(bytes))?;
            let table = upload.finish();
            address = table.ptr().expose_provenance() as u64;
            words = Some(table.clone().narrow(0, 8 * self.report_len));
            self.fills.push(table);
        }
        let uses = Uses { reads: &self.reads, fills: &self.fills, overwrites: &self.overwrites };
        queue(&self.stream, uses, || kernels(&Queue { launch: &self, table: address }))?;
        Ok(Report { stream: self.stream, words })
    }
}

/// An empty buffer is never reached, and may be anywhere.
fn note(buffers: &mut Vec<DeviceBuffer>, buffer: &DeviceBuffer, device: Device) -> u64 {
    if buffer.is_empty() {
        return 0;
    }
    assert!(buffer.device() == device && buffer.suits_kernels());
    if !buffers.last().is_some_and(|last| last.shares_owner(buffer)) {
        buffers.push(buffer.clone());
    }
    buffer.ptr().expose_provenance() as u64
}

/// The stream of a [`Launch`], once that is ready for its kernels.
pub(crate) struct Queue<'a> {
    launch: &'a Launch,
    /// The address of the table, and so of the report.
    pub(crate) table: u64,
}

impl Queue<'_> {
    /// Queues a kernel with at least this many threads.
    ///
    /// # Safety
    /// Given this argument, the kernel reaches only the table and the buffers that the launch was told
    /// of, and writes only the table and those that it fills or overwrites.
    pub(crate) unsafe fn push<A: Pod>(
        &self,
        kernel: Kernel<A>,
        threads: u128,
        argument: &A,
    ) -> Result<()> {
        // SAFETY: the kernel's type is that of its argument, and the caller vouches for the rest.
        unsafe { self.push_named(kernel.0, threads, bytemuck::bytes_of(argument)) }
    }

    /// # Safety
    /// As for [`push`](Self::push), and the kernel takes such an argument.
    unsafe fn push_named(&self, name: &str, threads: u128, argument: &[u8]) -> Result<()> {
        const MOST: usize = i32::MAX as usize;
        let found = usize::try_from(threads.div_ceil(THREADS as u128)).unwrap_or(usize::MAX);
        let size = match found {
            0 => return Ok(()),
            1..=MOST => [found as u32, THREADS as u32],
            _ => {
                return Err(Error::limit("a kernel's number of blocks", MOST, found));
            }
        };
        let Launch { module, stream, .. } = self.launch;
        // SAFETY: `queue` has made the stream's context current, which is the module's, and keeps and orders the buffers. The
        // caller vouches for the rest.
        unsafe { module.launch(stream, name, size, argument) }
    }
}

/// What the kernels of a [`Launch`] will have found. Dropping it waits for nothing.
pub(crate) struct Report {
    stream: Arc<Stream>,
    words: Option<DeviceBuffer>,
}

impl Report {
    /// Waits for the kernels, and returns their lowest fault and their counts.
    pub(crate) fn read(self) -> Result<(Option<usize>, Vec<usize>)> {
        let Some(words) = self.words else { return Ok((None, Vec::new())) };
        let block = staging::pinned(cuda::ordinal(&self.stream), words.len())?;
        let mut download = Transfer::new(block, self.stream);
        download.push(&words)?;
        let words = download.finish().to_vec::<u64>()?;
        let counts = words[1..].iter().map(|&count| count as usize).collect();
        Ok(((words[0] != NONE).then_some(words[0] as usize), counts))
    }
}
