//! An allocator with a budget, given to one call and then set for a whole scope.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrow_device::{
    AlignedAllocator, Allocator, Block, DType, Device, Error, Request, Tensor, env,
};

#[derive(Debug)]
struct Budget {
    left: Arc<AtomicUsize>,
}

impl Allocator for Budget {
    fn allocate(&self, request: &Request) -> Result<Block, Error> {
        let (block, size) = (AlignedAllocator::default().allocate(request)?, request.size());
        self.left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(size)).map_err(
            |left| Error::Allocator {
                kind: "MemoryError".into(),
                message: format!("{size} bytes were asked for and {left} are left"),
            },
        )?;
        let left = Arc::clone(&self.left);
        Ok(block.on_release(move |_freed_here| _ = left.fetch_add(size, Relaxed)))
    }
}

/// A library's kernel, which leaves the choice of memory to its caller.
fn kernel(rows: usize) -> Result<Tensor, Error> {
    let mut result = env::zeros(&[rows, 8], DType::F32, Device::Cpu)?;
    result.view_mut::<f32>()?.fill(1.0);
    Ok(result)
}

fn main() -> Result<(), Error> {
    let budget = Arc::new(Budget { left: Arc::new(AtomicUsize::new(1000)) });
    let report = |step: &str| println!("{step}: {} bytes left", budget.left.load(Relaxed));

    let matrix = Tensor::zeros_in(&[5, 5], DType::F32, Device::Cpu, budget.clone())?;
    report("a matrix");
    let transposed = matrix.permute(&[1, 0])?.contiguous()?;
    report("its copy, from the same allocator");
    let result = env::with_allocator(Some(budget.clone()), || kernel(10))?;
    report("a kernel's result");
    if let Err(error) = env::with_allocator(Some(budget.clone()), || kernel(1000)) {
        println!("a larger one: {error}");
    }
    drop((matrix, transposed, result));
    report("all dropped");
    Ok(())
}
