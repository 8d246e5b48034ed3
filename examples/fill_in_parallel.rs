//! Four threads fill one allocation, which then becomes a record batch without a copy.
#![forbid(unsafe_code)]

use arrow_device::group::Group;
use arrow_device::{DType, DeviceBuffer, Error, Layout};

const ROWS: usize = 4;

fn main() -> Result<(), Error> {
    // One allocation: a column of ids, and after it a column of RGB pixels.
    let mut group = Group::new();
    let memory = group.insert(DeviceBuffer::from_vec(vec![0_u32; ROWS * 4]));
    let ids = group.describe(memory, DType::U32, Layout::row_major(&[ROWS])?)?;
    let rgb = Layout::strided(&[ROWS, 3], &[3, 1], ROWS)?;
    let pixels = group.describe(memory, DType::F32, rgb.clone())?;

    // The channels interleave, and are still disjoint.
    let mut writers = vec![ids];
    for channel in 0..3 {
        writers.push(group.describe(memory, DType::F32, rgb.select(1, channel)?)?);
    }
    let parts = group.split_mut(&writers)?;
    std::thread::scope(|scope| {
        let fill = |(index, mut part): (usize, arrow_device::group::Part<'_>)| {
            match part.dtype() {
                DType::U32 => part
                    .write()?
                    .view_mut()
                    .iter_mut()
                    .zip(100_u32..)
                    .for_each(|(slot, id)| *slot = id),
                _ => part.write()?.view_mut().fill(index as f32 / 4.0),
            }
            Ok::<(), Error>(())
        };
        let threads: Vec<_> =
            parts.into_iter().enumerate().map(|part| scope.spawn(move || fill(part))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("no thread panics"))
    })?;

    if let Err(error) = group.split_mut(&[pixels, writers[1]]) {
        println!("the pixels and their red channel at once: {error}");
    }
    println!("ids: {:?}", group.read::<u32>(ids)?.view().as_slice()?);
    println!("pixels: {:?}", group.read::<f32>(pixels)?.view().as_slice()?);
    let batch = group.into_record_batch(&[("id", ids), ("pixel", pixels)])?;
    println!("a batch of {} rows and {} columns", batch.num_rows(), batch.num_columns());
    Ok(())
}
