//! Choosing a typed kernel, and its number of threads.
//!
//! Each function returns `None` for a job that its kernels cannot count or whose addresses are misaligned.

use std::mem::offset_of;

use bytemuck::Pod;

use super::THREADS;
use super::arguments::{
    GpuCast, GpuCastJob, GpuDivisor, GpuJoinJob, GpuKind, GpuNumber, GpuPadJob, GpuSource,
    GpuSplitJob, GpuTakeJob,
};

/// The words that each thread moves, and the rows of a column that a warp does at a time.
const LOADS: usize = 4;
const SEGMENT: usize = 32 * LOADS;

/// A kernel with its argument, but for the address of its `fault`.
pub(crate) struct Call {
    pub(crate) name: String,
    pub(crate) threads: u128,
    argument: Vec<u8>,
    /// Where the argument has that address.
    fault: Option<usize>,
}

impl Call {
    fn new(name: String, blocks: usize, job: impl Pod, fault: Option<usize>) -> Self {
        let argument = bytemuck::bytes_of(&job).to_vec();
        Self { name, threads: blocks as u128 * THREADS as u128, argument, fault }
    }

    pub(crate) fn argument(&self, fault: u64) -> Vec<u8> {
        let mut argument = self.argument.clone();
        self.fault.inspect(|&at| argument[at..][..8].copy_from_slice(&fault.to_ne_bytes()));
        argument
    }
}

/// An element that the kernels are compiled for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct GpuType(usize);

const TYPES: [(&str, GpuKind, usize); 7] = [
    ("u8", GpuKind::UInt, 1),
    ("i32", GpuKind::Int, 4),
    ("i64", GpuKind::Int, 8),
    ("f16", GpuKind::Float, 2),
    ("bf16", GpuKind::BFloat, 2),
    ("f32", GpuKind::Float, 4),
    ("f64", GpuKind::Float, 8),
];

impl GpuType {
    /// What only a [`GpuSource`] can have.
    pub(crate) const BIT: Self = Self(TYPES.len());

    /// Bytes that are only moved get any type of their size.
    pub(crate) fn of(number: GpuNumber) -> Option<Self> {
        let is_it = |&(_, kind, size): &(_, GpuKind, usize)| {
            size as u32 == number.size && [kind as u32, GpuKind::Raw as u32].contains(&number.kind)
        };
        TYPES.iter().position(is_it).map(Self)
    }

    pub(crate) fn of_cast(cast: &GpuCast) -> Option<[Self; 2]> {
        Some([Self::of(cast.from)?, Self::of(cast.to)?]).filter(|_| cast.is_pair == 0)
    }

    pub(crate) fn size(self) -> usize {
        TYPES.get(self.0).map_or(1, |it| it.2)
    }

    fn name(self) -> &'static str {
        TYPES[self.0].0
    }

    /// A column of these at `values`, without nulls.
    pub(crate) fn source(self, values: u64) -> Option<GpuSource> {
        let source = GpuSource { values, element: self.0 as u16, ..Default::default() };
        is_aligned(&[values], self.size()).then_some(source)
    }
}

fn is_aligned(addresses: &[u64], size: usize) -> bool {
    addresses.iter().all(|it| it.is_multiple_of(size as u64))
}

/// Leaves room for a block's threads to count past it.
pub(crate) fn small(count: usize) -> Option<u32> {
    (count < (1 << 31) - (1 << 16)).then_some(count as u32)
}

fn divisor(by: u32) -> GpuDivisor {
    let shift = by.next_power_of_two().ilog2();
    GpuDivisor {
        factor: ((((1 << shift) - u64::from(by)) << 32) / u64::from(by) + 1) as u32,
        shift,
    }
}

/// The segments that a tile of these elements holds, and so its most columns.
pub(crate) fn tile_segments(size: usize) -> usize {
    if size == 8 { 32 } else { 64 }
}

/// Reads and writes `count` adjacent elements.
pub(crate) fn cast(
    [from, to]: [GpuType; 2],
    source: u64,
    target: u64,
    count: usize,
) -> Option<Call> {
    let lanes = 16 / from.size().max(to.size());
    (is_aligned(&[source], lanes * from.size()) && is_aligned(&[target], lanes * to.size()))
        .then_some(())?;
    let job = GpuCastJob {
        source,
        target,
        fault: 0,
        vectors: small(count / lanes)?,
        rest: (count % lanes) as u32,
    };
    Some(Call::new(
        format!("cast_{}_{}", from.name(), to.name()),
        count.div_ceil(lanes * LOADS * THREADS),
        job,
        Some(offset_of!(GpuCastJob, fault)),
    ))
}

/// Reads `rows` of each of the `columns`, of which a tile holds at most [`tile_segments`], and writes that many rows
/// that are `pitch` elements apart.
pub(crate) fn join(
    columns: &[GpuSource],
    rows: usize,
    to: GpuType,
    target: u64,
    pitch: usize,
) -> Option<Call> {
    is_aligned(&[target], to.size()).then_some(())?;
    let segments = (tile_segments(to.size()) / columns.len()).min(rows.div_ceil(SEGMENT));
    let (pitch, width) = (pitch as u64, columns.len() as u32);
    let mut job = GpuJoinJob {
        target,
        pitch,
        rows: small(rows)?,
        width,
        segments: segments as u32,
        ..Default::default()
    };
    job.columns[..columns.len()].copy_from_slice(columns);
    Some(Call::new(
        format!("join_{}", to.name()),
        rows.div_ceil(segments * SEGMENT),
        job,
        Some(offset_of!(GpuJoinJob, fault)),
    ))
}

/// Reads `rows` of `width` elements of this `size` that are `pitch` elements apart, and writes their columns end to end.
pub(crate) fn split(
    size: usize,
    [source, target]: [u64; 2],
    [rows, width]: [usize; 2],
    pitch: usize,
) -> Option<Call> {
    (size <= 8 && is_aligned(&[source, target], size)).then_some(())?;
    let band = width.min(tile_segments(size));
    let (bands, segments) =
        (width.div_ceil(band), (tile_segments(size) / band).min(rows.div_ceil(SEGMENT)));
    let job = GpuSplitJob {
        source,
        target,
        source_pitch: pitch as u64,
        target_pitch: rows as u64,
        rows: small(rows)?,
        width: small(width)?,
        band: band as u32,
        bands: bands as u32,
        segments: segments as u32,
        unused: 0,
    };
    Some(Call::new(format!("split_{size}"), bands * rows.div_ceil(segments * SEGMENT), job, None))
}

/// Reads `count` signed indices of `index_size` bytes and the rows of the job's source that they name, if those are
/// there, and writes that many rows of `row_bytes`.
pub(crate) fn take(
    job: GpuTakeJob,
    count: usize,
    index_size: usize,
    row_bytes: usize,
) -> Option<Call> {
    (job.rows > 0 && is_aligned(&[job.indices], index_size)).then_some(())?;
    let size = 1 << (job.source | job.target | row_bytes as u64 | 16).trailing_zeros();
    let (words, count) = (small(row_bytes / size)?, small(count * (row_bytes / size))?);
    let job = GpuTakeJob { count, words, by_words: divisor(words), ..job };
    Some(Call::new(
        format!("take_{size}_i{}", 8 * index_size),
        (count as usize).div_ceil(LOADS * THREADS),
        job,
        Some(offset_of!(GpuTakeJob, fault)),
    ))
}

/// Reads the offsets of `count / room` lists, and their bits and items if those are there. It writes `count` elements and bools.
pub(crate) fn pad(job: GpuPadJob, cast: &GpuCast, offset_size: usize) -> Option<Call> {
    let name = match GpuType::of_cast(cast)? {
        [from, to] if from == to => to.size().to_string(),
        [from, to] if [from.name(), to.name()] == ["i32", "i64"] => "widened".into(),
        _ => return None,
    };
    let sizes = [
        (job.values, cast.from.size as usize),
        (job.target, cast.to.size as usize),
        (job.offsets, offset_size),
    ];
    sizes.iter().all(|&(address, size)| is_aligned(&[address], size)).then_some(())?;
    let (blocks, job) = (
        (job.count as usize).div_ceil(LOADS * THREADS),
        GpuPadJob { by_room: divisor(job.room), ..job },
    );
    Some(Call::new(
        format!("pad_{name}_i{}", 8 * offset_size),
        blocks,
        job,
        Some(offset_of!(GpuPadJob, fault)),
    ))
}
