//! cudarc's slices and our allocators as owners.

use std::sync::Arc;

use arrow_device::{
    CudaAllocator, DType, Device, DeviceBuffer, Error, Options, OwnerKind, Pool, Tensor, cuda,
};
use cudarc::driver::{CudaSlice, DevicePtr, PinnedHostSlice, UnifiedSlice, result};

use crate::common::{Counter, arange};
use crate::{GPU, assert_error, download, driver};

#[test]
fn a_cuda_slice_comes_back_after_dlpack_when_it_is_unique() {
    let driver = driver();
    let stream = driver.busy_stream();
    let slice = stream.clone_htod(&[1, 2, 3, 4]).unwrap();
    let address = slice.device_ptr(&stream).0;

    let tensor = Tensor::try_from(slice).unwrap().reshape(&[2, 2]).unwrap();
    assert_eq!(
        (tensor.device(), tensor.owner_kind(), tensor.host_ptr()),
        (GPU, OwnerKind::CudaSlice, None)
    );
    assert_eq!(download(&tensor), [1, 2, 3, 4]);
    assert_error!(tensor.clone().into_owner::<CudaSlice<i32>>(), Error::Shared);
    assert_error!(tensor.clone().into_owner::<CudaSlice<f32>>(), Error::WrongOwner { .. });

    let export = tensor.into_dlpack().unwrap();
    assert_eq!((crate::data(&export) as u64, export.flags().bits()), (address, 0));
    // SAFETY: our own export.
    let slice: CudaSlice<i32> =
        unsafe { Tensor::from_dlpack(export) }.unwrap().into_owner().unwrap();
    assert_eq!(slice.device_ptr(&stream).0, address);
}

#[test]
fn a_slice_written_on_a_stream_that_cudarc_does_not_track_is_read_finished() {
    let driver = driver();
    let busy = driver.busy_stream();
    // A second value for the same context has no streams of its own, so it tracks nothing.
    let untracked = cudarc::driver::CudaContext::new(0).unwrap();
    let mut slice = untracked.default_stream().alloc_zeros::<i32>(2).unwrap();
    untracked.synchronize().unwrap();
    // SAFETY: `busy` outlives the wrapper.
    unsafe { untracked.wrap_borrowed_stream(busy.cu_stream()) }
        .memcpy_htod(&[5, 6], &mut slice)
        .unwrap();

    let tensor = Tensor::try_from(slice).unwrap();
    assert_eq!(download(&tensor), [5, 6]);
    // Nor does it make its context current to free, which a new thread has none of.
    std::thread::spawn(move || drop(tensor)).join().unwrap();
}

#[test]
fn a_pinned_slice_is_an_ordinary_array_and_is_recognised_again() {
    let driver = driver();
    // SAFETY: it is filled before it is read.
    let mut slice = unsafe { driver.context.alloc_pinned_with_flags::<i32>(3, 0) }.unwrap();
    let (source, address) =
        (driver.busy_stream().clone_htod(&[7, 8, 9]).unwrap(), slice.as_ptr().unwrap());
    source.stream().memcpy_dtoh(&source, &mut slice).unwrap();

    let (field, array) = Tensor::try_from(slice).unwrap().into_arrow("x").unwrap();
    assert_eq!(array.to_data().buffer::<i32>(0), [7, 8, 9]);
    let tensor = Tensor::from_arrow(&field, array).unwrap();
    assert_eq!(tensor.device(), Device::CudaPinned);
    assert_eq!(tensor.into_owner::<PinnedHostSlice<i32>>().unwrap().as_ptr().unwrap(), address);
}

#[test]
fn managed_memory_is_an_ordinary_array_and_is_recognised_again() {
    let driver = driver();
    // SAFETY: it is filled before it is read.
    let mut slice = unsafe { driver.context.alloc_unified::<i32>(2, true) }.unwrap();
    slice.as_mut_slice().unwrap().fill(4);
    let (field, array) = Tensor::try_from(slice).unwrap().into_arrow("x").unwrap();
    let tensor = Tensor::from_arrow(&field, array).unwrap();
    assert_eq!(
        (tensor.device(), download(&tensor.to_device(GPU).unwrap())),
        (Device::CudaManaged, vec![4, 4])
    );
    assert_eq!(tensor.host_ptr().unwrap().addr(), tensor.device_ptr().unwrap().addr());
    assert_eq!(tensor.into_owner::<UnifiedSlice<i32>>().unwrap().len(), 2);

    let zeros =
        Tensor::zeros_in(&[3], DType::I32, Device::Cpu, Arc::new(CudaAllocator::managed(0)))
            .unwrap();
    assert_eq!(
        (zeros.device(), zeros.as_slice::<i32>().unwrap()),
        (Device::CudaManaged, &[0; 3][..])
    );
    assert_eq!(
        download(&arange(&[2]).to_device(GPU).unwrap().to_device(Device::CudaManaged).unwrap()),
        [0, 1]
    );
}

#[test]
fn allocators_zero_and_work_under_a_pool() {
    let driver = driver();
    for (device, source) in
        [(GPU, CudaAllocator::device(0)), (Device::CudaPinned, CudaAllocator::pinned(0))]
    {
        assert_eq!(download(&Tensor::zeros(&[5], DType::I32, device).unwrap()), [0; 5]);
        let pool = Arc::new(Pool::with_source(1 << 20, Arc::new(source)));
        drop(arange(&[5]).to_device_with(device, &Options::new().allocator(pool.clone())).unwrap());
        driver.context.synchronize().unwrap();
        let reused = Tensor::zeros_in(&[5], DType::I32, device, pool.clone()).unwrap();
        assert_eq!(
            (reused.device(), download(&reused), pool.stats().hits),
            (device, vec![0; 5], 1)
        );
    }
    assert_error!(
        Tensor::zeros_in(&[1], DType::U8, Device::Cpu, Arc::new(CudaAllocator::device(0))),
        Error::UnsupportedDevice { .. }
    );
}

#[test]
fn a_foreign_device_pointer_is_released_once() {
    let (driver, released) = (driver(), Counter::default());
    let theirs = driver.context.default_stream().clone_htod(&[3_i32, 4]).unwrap();
    driver.context.synchronize().unwrap();
    let (address, callback) = (theirs.device_ptr(theirs.stream()).0, released.callback());
    // SAFETY: the closure keeps the slice.
    let buffer = unsafe {
        DeviceBuffer::from_raw(address as *const u8, 8, GPU, move || (drop(theirs), callback()).1)
    };
    let tensor =
        Tensor::new(buffer, DType::I32, arrow_device::Layout::row_major(&[2]).unwrap()).unwrap();
    assert_eq!((download(&tensor), released.get()), (vec![3, 4], 0));
    drop(tensor);
    assert_eq!(released.get(), 1);
}

#[test]
fn failures_are_typed_errors() {
    let _driver = driver();
    let count = cuda::device_count().unwrap();
    assert_error!(arange(&[1]).to_device(Device::Cuda(count)), Error::NoSuchDevice { ordinal, .. } if *ordinal == count);
    assert_error!(
        Tensor::zeros(&[1 << 50], DType::U8, GPU),
        Error::OutOfMemory { device: GPU, .. }
    );
    assert_error!(Tensor::zeros(&[1 << 62, 4], DType::U8, GPU), Error::Overflow);
}

#[test]
fn the_host_never_reads_device_memory() {
    let _driver = driver();
    let tensor = arange(&[2, 2]).to_device(GPU).unwrap();
    assert_eq!(format!("{tensor:?}"), "Tensor { shape: [2, 2], dtype: int32, device: cuda:0 }");
    assert_error!(tensor.view::<i32>(), Error::NotOnHost { .. });
    assert_error!(tensor.to_vec::<i32>(), Error::NotOnHost { .. });
    assert_error!(tensor.clone().into_arrow("x"), Error::NotOnHost { .. });
    assert_eq!(tensor.to_device(Device::Cpu).unwrap().to_vec::<i32>().unwrap(), [0, 1, 2, 3]);
}

#[test]
fn the_threads_context_is_left_as_it_was() {
    let _driver = driver();
    let thread = std::thread::spawn(|| {
        assert_eq!(download(&arange(&[2]).to_device(GPU).unwrap()), [0, 1]);
        result::ctx::get_current().unwrap().is_none()
    });
    assert!(thread.join().unwrap());
}
