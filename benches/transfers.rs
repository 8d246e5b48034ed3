//! Transfer rates on a real GPU, beside the bare driver. `tests/gpu/run` runs this.

#[path = "../tests/stand_in/mod.rs"]
#[cfg(target_os = "linux")]
mod stand_in;

use std::sync::Arc;
use std::time::Instant;

use arrow_device::arrow_array::{Array, RecordBatch};
use arrow_device::cudarc::driver::{DevicePtr, result};
use arrow_device::{CudaAllocator, DType, Device, DeviceArray, Options, Pool, Tensor, cuda};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const BYTES: usize = 256 << 20;

/// The median of 15 runs in seconds, after two to warm up.
fn time(mut run: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..17 {
        let clock = Instant::now();
        run()?;
        times.push(clock.elapsed().as_secs_f64());
    }
    times[2..].sort_by(f64::total_cmp);
    Ok(times[9])
}

fn main() -> Result<()> {
    #[cfg(target_os = "linux")]
    if stand_in::loaded().is_some() {
        println!("skipped: this is the stand-in driver, which has no speed to measure");
        std::process::exit(77);
    }
    let context = match cuda::context(0) {
        Ok(context) => context,
        Err(error) if std::env::args().any(|argument| argument == "--required") => {
            return Err(error.to_string().into());
        }
        Err(error) => {
            println!("skipped: {error}");
            return Ok(());
        }
    };
    println!("{}", context.name()?);
    let stream = context.new_stream()?;
    let pooled = |source| Options::new().allocator(Arc::new(Pool::with_source(2 * BYTES, source)));
    let (to_gpu, to_pinned) =
        (pooled(Arc::new(CudaAllocator::device(0))), pooled(Arc::new(CudaAllocator::pinned(0))));
    let to_pageable = Options::new().allocator(Arc::new(Pool::new(2 * BYTES)));

    let pageable = Tensor::from(vec![1_u8; BYTES]);
    let (mut pinned, on_gpu) = (
        pageable.to_device(Device::CudaPinned)?,
        Tensor::zeros(&[BYTES], DType::U8, Device::Cuda(0))?,
    );
    let scratch = stream.alloc_zeros::<u8>(BYTES)?;
    let address = scratch.device_ptr(&stream).0;
    // SAFETY: each copy is within `scratch`, and ends before its host memory is used again.
    let upload =
        |bytes: &[u8]| unsafe { result::memcpy_htod_async(address, bytes, stream.cu_stream()) };
    let bare_up = time(|| Ok(upload(pinned.as_slice()?).and_then(|()| stream.synchronize())?))?;
    let bare_down = time(|| {
        // SAFETY: as above.
        unsafe {
            result::memcpy_dtoh_async(pinned.as_mut_slice::<u8>()?, address, stream.cu_stream())
        }?;
        Ok(stream.synchronize()?)
    })?;
    for (name, source, device, options, bare) in [
        ("pinned to device", &pinned, Device::Cuda(0), &to_gpu, bare_up),
        ("pageable to device", &pageable, Device::Cuda(0), &to_gpu, bare_up),
        ("device to pinned", &on_gpu, Device::CudaPinned, &to_pinned, bare_down),
        ("device to pageable", &on_gpu, Device::Cpu, &to_pageable, bare_down),
    ] {
        let ours = time(|| Ok(source.to_device_with(device, options)?.synchronize()?))?;
        let rate = |seconds: f64| BYTES as f64 / seconds / 1e9;
        println!(
            "{name}: {:.1} GB/s, {:.0}% of a bare pinned copy's {:.1} GB/s (target 95%)",
            rate(ours),
            100.0 * bare / ours,
            rate(bare)
        );
    }

    let columns = (0..100)
        .map(|index| Ok((format!("c{index}"), Tensor::from(vec![1_f32; 4096]).into_arrow("")?.1)));
    let batch = RecordBatch::try_from_iter(columns.collect::<Result<Vec<_>>>()?)?;
    let one_by_one = time(|| {
        batch.columns().iter().try_for_each(|column| upload(&column.to_data().buffers()[0]))?;
        Ok(stream.synchronize()?)
    })?;
    let packed = time(|| {
        let _on_gpu = DeviceArray::from_record_batch(batch.clone())?
            .to_device_with(Device::Cuda(0), &to_gpu)?;
        Ok(context.synchronize()?)
    })?;
    println!(
        "100 columns of 4,096 f32: {:.0} us, {:.1}x one copy per buffer (target 3x)",
        packed * 1e6,
        one_by_one / packed
    );
    Ok(())
}
