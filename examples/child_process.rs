//! Passes a tensor to a child process, which reads the same memory.
//!
//! Run it with `cargo run --example child_process`.

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[cfg(unix)]
fn main() -> Result<()> {
    use std::os::fd::AsFd;
    use std::process::Command;
    use std::sync::Arc;

    use arrow_device::{DType, Device, DeviceBuffer, Layout, SharedAllocator, Tensor};

    const SHAPE: [usize; 2] = [1024, 8192];

    if let [offset, len] = &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        let descriptor = std::io::stdin().as_fd().try_clone_to_owned()?;
        // SAFETY: the parent has finished writing, and this process only reads.
        let buffer =
            unsafe { DeviceBuffer::map_shared(descriptor, offset.parse()?, len.parse()?) }?;
        let tensor = Tensor::new(buffer, DType::F32, Layout::row_major(&SHAPE)?)?;
        let sum: f64 = tensor.as_slice::<f32>()?.iter().copied().map(f64::from).sum();
        println!("the child sums {:?} to {sum}", tensor.shape());
        return Ok(());
    }

    // SAFETY: nothing writes the memory once the child has it.
    let shared = Arc::new(unsafe { SharedAllocator::new() }?);
    let mut tensor = Tensor::zeros_in(&SHAPE, DType::F32, Device::Cpu, shared)?;
    tensor.as_mut_slice::<f32>()?.fill(0.5);

    // A child that is already running would get the descriptor over a Unix socket.
    let buffer = tensor.into_buffer()?;
    let (descriptor, offset) = buffer.shared_descriptor()?;
    let range = [offset, buffer.len()].map(|number| number.to_string());
    let status = Command::new(std::env::current_exe()?).args(range).stdin(descriptor).status()?;
    if status.success() { Ok(()) } else { Err("the child failed".into()) }
}

#[cfg(not(unix))]
fn main() -> Result<()> {
    Err("shared memory needs Unix".into())
}
