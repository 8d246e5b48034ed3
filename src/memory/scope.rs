//! This thread's allocator, and the choice of an allocator for each result.

use std::cell::RefCell;
use std::sync::Arc;

use super::cuda::CudaAllocator;
use super::{Allocator, Block, Pool, Request, VecAllocator};
use crate::device::Device;
use crate::error::{Error, Result};

type Choice = Option<Arc<dyn Allocator>>;

thread_local! {
    static CURRENT: RefCell<Choice> = const { RefCell::new(None) };
}

/// This thread's allocator, if a scope has set one.
pub fn allocator() -> Option<Arc<dyn Allocator>> {
    // The variable is gone while the thread ends, and then there is no scope either.
    CURRENT.try_with(|current| current.borrow().clone()).ok().flatten()
}

/// Sets this thread's allocator and returns the previous one.
pub(crate) fn replace(allocator: Choice) -> Choice {
    CURRENT.try_with(|current| current.replace(allocator)).ok().flatten()
}

/// Runs `body` with this thread's allocator set, or unset for `None`. The previous one is restored
/// afterwards, also on a panic, so scopes nest.
///
/// ```
/// use std::sync::Arc;
/// use arrow_device::{Pool, Tensor, env};
///
/// let pool = Arc::new(Pool::new(1 << 20));
/// let reversed = Tensor::from(vec![1, 2, 3]).slice(0, .., -1)?;
/// let copy = env::with_allocator(Some(pool.clone()), || reversed.contiguous())?;
/// assert_eq!((copy.as_slice::<i32>()?, pool.stats().misses), (&[3, 2, 1][..], 1));
/// # Ok::<(), arrow_device::Error>(())
/// ```
pub fn with_allocator<R>(allocator: Option<Arc<dyn Allocator>>, body: impl FnOnce() -> R) -> R {
    struct RestoreAllocator(Choice);
    impl Drop for RestoreAllocator {
        fn drop(&mut self) {
            replace(self.0.take());
        }
    }
    let _restore = RestoreAllocator(replace(allocator));
    body()
}

/// A block from this thread's allocator, which runs without one so that it cannot call itself.
pub(crate) fn allocate_from_scope(request: &Request) -> Option<Result<Block>> {
    allocator().map(|allocator| with_allocator(None, || Block::allocate(request, allocator)))
}

/// A block for a result: from the allocator that the caller `chose`, else this thread's, else the
/// one `inherited` from the source, else the default. The middle two are passed over if they do
/// not serve the device.
pub(crate) fn allocate(
    request: &Request,
    chose: Option<&Arc<dyn Allocator>>,
    inherited: Option<&Arc<dyn Allocator>>,
) -> Result<Block> {
    allocate_with(request, chose, || inherited.cloned())
}

/// Like [`allocate`], but looks for the source's allocator only if that is needed.
pub(crate) fn allocate_with(
    request: &Request,
    chose: Option<&Arc<dyn Allocator>>,
    inherited: impl FnOnce() -> Choice,
) -> Result<Block> {
    if let Some(allocator) = chose {
        return Block::allocate(request, Arc::clone(allocator));
    }
    let served = |result: &Result<Block>| !matches!(result, Err(Error::UnsupportedDevice { .. }));
    let from_source = || inherited().map(|allocator| Block::allocate(request, allocator));
    (allocate_from_scope(request).filter(served))
        .or_else(|| from_source().filter(served))
        .unwrap_or_else(|| match request.device() {
            device if device == Device::Cpu || request.size() == 0 => {
                Block::checked(request, &VecAllocator)
            }
            device => Block::checked(request, &CudaAllocator::default_for(device)?),
        })
}

/// The most memory that one of the crate's own pools keeps idle.
const IDLE_CAP: usize = 512 << 20;

/// A pool for a loader's or Python's results on `device`.
pub(crate) fn result_pool(device: Device) -> Result<Pool> {
    Ok(match device {
        Device::Cpu => Pool::new(IDLE_CAP),
        _ => Pool::with_source(IDLE_CAP, Arc::new(CudaAllocator::default_for(device)?)),
    })
}
