//! What CUDA does to a whole process: which devices are open, and what is never freed.
#![cfg(all(feature = "cuda", target_os = "linux"))]

mod common;
mod stand_in;

use std::sync::Arc;

use arrow_device::{CudaAllocator, DType, Device, DeviceBuffer, Error, Options, Pool, Tensor};
use common::arange;
use cudarc::driver::{CudaContext, DevicePtr, result, sys};

/// One test, because the first part needs a device that we have never opened.
#[test]
fn work_that_we_cannot_see_or_wait_for() {
    assert_eq!(stand_in::count(c"cu"), 0);
    pinned_memory_waits_for_a_device_that_only_another_library_uses();
    the_last_holder_of_a_context_leaves_the_threads_own();
    a_failed_load_of_the_kernels_leaves_nothing_and_is_tried_again();
    a_forked_child_leaves_the_driver_alone();
    memory_that_cannot_be_waited_for_is_never_reused();
    memory_of_failed_work_that_cannot_be_waited_for_is_never_reused();
}

fn pinned_memory_waits_for_a_device_that_only_another_library_uses() {
    let pool = Arc::new(Pool::with_source(1 << 20, Arc::new(CudaAllocator::pinned(0))));
    let pinned =
        arange(&[4]).to_device_with(Device::CudaPinned, &Options::new().allocator(pool.clone()));
    let export = pinned.unwrap().into_dlpack().unwrap();
    let stream = CudaContext::new(1).unwrap().default_stream();
    let theirs = stream.alloc_zeros::<i32>(4).unwrap();
    // SAFETY: both ends hold 16 bytes, and ours is meant to stay until the copy has run.
    unsafe {
        let (to, from) = (theirs.device_ptr(&stream).0, export.tensor().data);
        sys::cuMemcpyHtoDAsync_v2(to, from, 16, stream.cu_stream()).result().unwrap();
    }
    drop(export);
    let _other = Tensor::zeros_in(&[4], DType::I32, Device::CudaPinned, pool.clone()).unwrap();
    assert_eq!(pool.stats().hits, 0);
    let copy = Tensor::try_from(theirs).unwrap().to_device(Device::Cpu).unwrap();
    assert_eq!(copy.as_slice::<i32>().unwrap(), [0, 1, 2, 3]);
    assert_eq!(pool.stats().idle_bytes, 64);
}

fn a_failed_load_of_the_kernels_leaves_nothing_and_is_tried_again() {
    let reversed = arange(&[3]).to_device(Device::Cuda(0)).unwrap().slice(0, .., -1).unwrap();
    let mut calls = 0..;
    while stand_in::count(c"modules") == 0 {
        stand_in::set(c"fail", calls.next().unwrap());
        _ = reversed.contiguous();
        stand_in::set(c"fail", -1);
    }
    assert!(calls.start > 2);
    let (launches, copy) =
        stand_in::during(c"cuLaunchKernel", || reversed.to_device(Device::Cpu).unwrap());
    assert_eq!(
        (launches, stand_in::count(c"modules"), copy.to_vec::<i32>().unwrap()),
        (1, 1, vec![2, 1, 0])
    );
}

fn the_last_holder_of_a_context_leaves_the_threads_own() {
    let slice = CudaContext::new(1).unwrap().default_stream().alloc_zeros::<u8>(1).unwrap();
    let buffer = DeviceBuffer::try_from(slice).unwrap();
    let thread = std::thread::spawn(move || {
        drop(buffer);
        result::ctx::get_current().unwrap().is_none()
    });
    assert!(thread.join().unwrap());
}

fn memory_that_cannot_be_waited_for_is_never_reused() {
    let pool = Arc::new(Pool::with_source(1 << 20, Arc::new(CudaAllocator::device(0))));
    let busy = Tensor::zeros_in(&[64], DType::U8, Device::Cuda(0), pool.clone()).unwrap();
    stand_in::set(c"cannot wait", 1);
    drop(busy);
    pool.trim(0);
    stand_in::set(c"cannot wait", 0);
    assert_eq!((pool.stats().used_bytes, pool.stats().idle_bytes), (64, 0));
}

fn memory_of_failed_work_that_cannot_be_waited_for_is_never_reused() {
    let source = arange(&[64]).to_device(Device::Cuda(0)).unwrap().slice(0, .., -1).unwrap();
    let mut failed_after_the_launch = 0;
    for call in 0..40 {
        let pool = Arc::new(Pool::with_source(1 << 20, Arc::new(CudaAllocator::device(0))));
        let options = Options::new().allocator(pool.clone());
        stand_in::set(c"cannot wait", 1);
        stand_in::set(c"fail", call);
        let (launches, copy) =
            stand_in::during(c"cuLaunchKernel", || source.contiguous_with(&options));
        stand_in::set(c"fail", -1);
        if copy.is_err() && launches > 0 {
            assert_eq!(pool.stats().idle_bytes, 0);
            failed_after_the_launch += usize::from(pool.stats().used_bytes > 0);
        }
        stand_in::set(c"cannot wait", 0);
        arrow_device::cuda::context(0).unwrap().synchronize().unwrap();
    }
    assert!(failed_after_the_launch > 0);
}

fn a_forked_child_leaves_the_driver_alone() {
    let inherited =
        [Device::Cuda(0), Device::CudaPinned].map(|it| arange(&[4]).to_device(it).unwrap());
    inherited[0].device_ptr();
    let calls = stand_in::count(c"cu");
    // SAFETY: no other thread is at work, and the child ends without running the parent's destructors.
    unsafe {
        if libc::fork() == 0 {
            drop(inherited);
            arrow_device::release_cuda_staging();
            let refused = arange(&[4]).to_device(Device::Cuda(0));
            let is_right = matches!(refused, Err(Error::CudaUnavailable { .. }));
            libc::_exit(i32::from(!is_right || stand_in::count(c"cu") != calls));
        }
        let mut status = -1;
        libc::wait(&raw mut status);
        assert_eq!(status, 0);
    }
}
