//! The common jobs on a GPU. On a real one: their speed beside a copy. Without one: the PTX instructions that they execute
//! on the stand-in driver, which is a count and no speed. A count past its bound, or a warp's gaps, make it fail.
#![cfg_attr(not(target_os = "linux"), allow(unused))]

#[path = "../tests/stand_in/mod.rs"]
#[cfg(target_os = "linux")]
mod stand_in;

use std::sync::Arc;
use std::time::Instant;

use arrow_device::arrow_array::{RecordBatch, make_array};
use arrow_device::arrow_buffer::NullBuffer;
use arrow_device::cudarc::driver::{CudaStream, DevicePtr, result};
use arrow_device::{
    ArrowOptions, Column, CudaAllocator, DType, Device, DeviceArray, Options, Order, PadOptions,
    Pool, Ragged, Table, Tensor, cuda,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

type Call = dyn Fn(&Options) -> std::result::Result<Tensor, arrow_device::Error>;

const GPU: Device = Device::Cuda(0);

struct Job {
    name: String,
    /// The most instructions for each element of the result, and whether its loads may be scattered.
    bound: (u64, bool),
    /// The bytes that it reads.
    read: usize,
    call: Box<Call>,
}

fn numbers(shape: &[usize], dtype: DType) -> Result<Tensor> {
    let bytes =
        Tensor::from(Vec::from_iter((0..shape.iter().product()).map(|it: usize| (it % 251) as u8)));
    Ok(bytes.contiguous_with(&Options::new().dtype(dtype))?.reshape(shape)?)
}

fn jobs(elements: usize) -> Result<Vec<Job>> {
    use DType::*;
    let (mut jobs, rng) = (Vec::new(), &mut fastrand::Rng::with_seed(0));
    let mut add = |name: String, bound, read, call| jobs.push(Job { name, bound, read, call });
    for (from, to) in [
        (F32, F16),
        (F32, BF16),
        (F64, F32),
        (F16, F32),
        (I64, I32),
        (I32, I64),
        (I64, F32),
        (U8, F32),
    ] {
        let values = numbers(&[elements], from)?.to_device(GPU)?;
        let call = Box::new(move |it: &Options| values.contiguous_with(&it.clone().dtype(to)));
        add(format!("cast {from} to {to}"), (12, false), elements * from.size(), call as _);
    }
    for (width, from, has_nulls) in
        [(48, F32, false), (5, F32, false), (256, F32, false), (48, F32, true), (48, F64, false)]
    {
        let (rows, mut columns) = (elements / width, Vec::new());
        for index in 0..width {
            let nulls =
                has_nulls.then(|| NullBuffer::from_iter((0..rows).map(|_| rng.u8(..10) > 0)));
            let array =
                numbers(&[rows], from)?.into_arrow("x")?.1.to_data().into_builder().nulls(nulls);
            columns.push((index.to_string(), make_array(array.build()?)));
        }
        let batch =
            DeviceArray::from_record_batch(RecordBatch::try_from_iter(columns)?)?.to_device(GPU)?;
        let (table, note) =
            (Table::from_device_arrays(&[batch])?, if has_nulls { " with nulls" } else { "" });
        let call = Box::new(move |it: &Options| {
            table.to_matrix(Order::RowMajor, &it.clone().dtype(F32).fill(0))
        });
        let bound = if has_nulls || from != F32 { 30 } else { 20 };
        add(
            format!("{width} columns of {from}{note} to a matrix"),
            (bound, false),
            elements * from.size(),
            call,
        );
    }
    let matrix = numbers(&[elements / 48, 48], F32)?.to_device(GPU)?.permute(&[1, 0])?;
    add(
        "a matrix to 48 columns".into(),
        (20, false),
        4 * elements,
        Box::new(move |it| matrix.contiguous_with(it)),
    );
    for width in [1, 16, 768] {
        let rows = numbers(&[elements / width, width], F32)?.to_device(GPU)?;
        let column =
            Column::from_device_arrays(&[rows.into_device_array("x", &ArrowOptions::new())?])?;
        let indices = Tensor::from(Vec::from_iter(
            (0..(elements / width)).map(|_| rng.i64(0..(elements / width) as i64)),
        ))
        .to_device(GPU)?;
        let (read, bound) = (4 * elements + 8 * indices.len(), if width == 1 { 25 } else { 12 });
        add(
            format!("take, {width} wide"),
            (bound, true),
            read,
            Box::new(move |it| column.take_at(&indices, it)),
        );
    }
    for room in [24, 512] {
        let mut offsets = vec![0];
        (0..elements / room).for_each(|row| offsets.push(offsets[row] + rng.i32(1..=room as i32)));
        let items = offsets[offsets.len() - 1] as usize;
        let lists = Ragged::new(numbers(&[items], I64)?, offsets.into())?
            .into_device_array("x", &ArrowOptions::new())?;
        let (column, padding) =
            (Column::from_device_arrays(&[lists.to_device(GPU)?])?, PadOptions::new().length(room));
        // The mask's bytes count too.
        add(
            format!("pad to {room}, with its mask"),
            (35, false),
            8 * items + elements,
            Box::new(move |it| Ok(column.pad(&padding, it)?.0)),
        );
    }
    Ok(jobs)
}

#[cfg(target_os = "linux")]
fn count() -> Result<()> {
    let counts = || {
        [c"violations", c"instructions", c"scattered loads", c"scattered stores"]
            .map(stand_in::count)
    };
    stand_in::set(c"watch", 1);
    println!("| Job | Instructions for each element |\n|---|--:|");
    let mut misses = Vec::new();
    for Job { name, bound: (most, may_scatter), call, .. } in jobs(3 << 16)? {
        let (before, result, after) = (counts(), call(&Options::new())?, counts());
        let [_, instructions, loads, stores] = std::array::from_fn(|it| after[it] - before[it]);
        println!("| {name} | {:.1} |", instructions as f64 / result.len() as f64);
        if instructions > most * result.len() as u64
            || after[0] + stores > 0
            || (loads > 0 && !may_scatter)
        {
            misses.push(format!(
                "{name}: {instructions} instructions, {loads} loads and {stores} stores with gaps"
            ));
        }
    }
    if misses.is_empty() { Ok(()) } else { Err(misses.join("; ").into()) }
}

/// The medians in microseconds: between two events on a busy stream, which hides the host's time to queue the
/// work, and of whole calls on an idle one.
fn time(
    stream: &Arc<CudaStream>,
    delay: &dyn Fn() -> Result<()>,
    call: &dyn Fn() -> Result<()>,
) -> Result<[f64; 2]> {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..9 {
        let timed = Some(arrow_device::cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT);
        let (start, end) = (
            delay().and_then(|()| Ok(stream.record_event(timed)?))?,
            call().and_then(|()| Ok(stream.record_event(timed)?))?,
        );
        times[0].push(f64::from(start.elapsed_ms(&end)?) * 1e3);
        let clock = Instant::now();
        call().and_then(|()| Ok(stream.synchronize()?))?;
        times[1].push(clock.elapsed().as_secs_f64() * 1e6);
    }
    Ok(times.map(|mut own| {
        own.sort_by(f64::total_cmp);
        own[own.len() / 2]
    }))
}

fn measure(elements: usize) -> Result<()> {
    let stream = cuda::context(0)?.new_stream()?;
    let pool = Arc::new(Pool::with_source(4 << 30, Arc::new(CudaAllocator::device(0))));
    let (options, scratch) = (
        Options::new().stream(stream.clone()).allocator(pool),
        stream.alloc_zeros::<u8>(32 * elements)?,
    );
    let address = scratch.device_ptr(&stream).0;
    let copy = |bytes: usize| -> Result<()> {
        stream.context().bind_to_thread()?;
        // SAFETY: both halves lie in `scratch`, which outlives the stream's work.
        Ok(unsafe {
            result::memcpy_dtod_async(
                address + 16 * elements as u64,
                address,
                bytes,
                stream.cu_stream(),
            )
        }?)
    };
    let delay = || (0..4).try_for_each(|_| copy(16 * elements));
    println!(
        "A job that can fail also fetches its report between the events. The copy moves as many bytes."
    );
    println!(
        "| Job | On the GPU, us | Share of a copy's speed | Whole call, us |\n|---|--:|--:|--:|"
    );
    for Job { name, read, call, .. } in jobs(elements)? {
        let written = call(&options).map(|it| it.len() * it.dtype().size())?;
        let [plain, _] = time(&stream, &delay, &|| copy((read + written) / 2))?;
        let [alone, whole] = time(&stream, &delay, &|| Ok(call(&options).map(drop)?))?;
        println!("| {name} | {alone:.0} | {:.0}% | {whole:.0} |", 100.0 * plain / alone);
    }
    Ok(())
}

#[cfg(target_os = "linux")]
fn main() -> Result<()> {
    let has = |name: &str| std::env::args().any(|it| it == name);
    if !has("--probe") && !has("--time") {
        return count();
    }
    let (is_stand_in, mut version) = (stand_in::loaded().is_some(), 0);
    let name = cuda::context(0)?.name()?;
    // SAFETY: the driver has been loaded, and the pointer is valid for a write.
    unsafe { arrow_device::cudarc::driver::sys::cuDriverGetVersion(&raw mut version) }.result()?;
    println!("{name}, with a driver for CUDA {}.{}", version / 1000, version % 1000 / 10);
    if is_stand_in == std::env::var_os("ARROW_DEVICE_GPU").is_some() {
        return Err("ARROW_DEVICE_GPU has to be set on a real GPU, and only there".into());
    }
    let clock = Instant::now();
    arrow_device::load_cuda_kernels(0).map_err(|error| error.to_string())?;
    println!("all kernels loaded in {:.1} s", clock.elapsed().as_secs_f64());
    if has("--time") { measure(if is_stand_in { 3 << 10 } else { 3 << 24 }) } else { Ok(()) }
}

#[cfg(not(target_os = "linux"))]
fn main() {}
