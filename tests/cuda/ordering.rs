//! Nothing is read before it is written, and nothing is freed or reused while it is read.

use std::sync::Arc;

use arrow_device::{CopyPolicy, CudaAllocator, DType, Device, Options, Pool, Tensor, cuda};
use cudarc::driver::{CudaSlice, result};

use crate::common::arange;
use crate::{GPU, Reading, data, download, driver};

const VALUES: [i32; 4] = [0, 1, 2, 3];

#[test]
fn an_export_of_a_queued_upload_is_read_finished() {
    let driver = driver();
    let consumer = driver.context.new_stream().unwrap();
    let upload = || driver.queued_upload(&arange(&[4]));
    let read = |address| assert_eq!(Reading::queue(&consumer, address, 4).finish(), VALUES);

    read(data(&upload().into_dlpack_on(Some(&consumer)).unwrap()));
    read(data(&upload().into_dlpack().unwrap()));
    let kept = upload();
    read(data(&kept.to_dlpack().unwrap()));
    let legacy = upload().into_legacy_dlpack(CopyPolicy::Never).unwrap();
    // SAFETY: a legacy header has no version to check.
    read(unsafe { legacy.tensor() }.data);

    let own_kernel = upload();
    own_kernel.order_before(&consumer).unwrap();
    read(own_kernel.device_ptr().unwrap());
}

#[test]
fn a_writable_export_waits_for_our_readers() {
    let driver = driver();
    let writer = driver.context.new_stream().unwrap();
    for on_stream in [true, false] {
        let source = arange(&[4]).to_device(GPU).unwrap();
        let copy = source
            .to_device_with(Device::CudaPinned, &Options::new().stream(driver.busy_stream()))
            .unwrap();
        let export =
            if on_stream { source.into_dlpack_on(Some(&writer)) } else { source.into_dlpack() }
                .unwrap();
        // SAFETY: the export is writable.
        unsafe { result::memset_d8_async(data(&export) as u64, 9, 16, writer.cu_stream()) }
            .unwrap();
        writer.synchronize().unwrap();
        assert_eq!(copy.as_slice::<i32>().unwrap(), VALUES);
    }
}

#[test]
fn an_import_waits_for_its_producers_stream() {
    let driver = driver();
    for through_dlpack in [true, false] {
        let (tensor, producer) =
            (Tensor::zeros(&[2], DType::I32, GPU).unwrap(), driver.busy_stream());
        tensor.order_before(&producer).unwrap();
        // SAFETY: nothing else has the tensor.
        unsafe {
            result::memset_d8_async(tensor.device_ptr().unwrap() as u64, 1, 8, producer.cu_stream())
        }
        .unwrap();
        let tensor = if through_dlpack {
            // SAFETY: our own export, with work pending on that stream.
            unsafe { Tensor::from_dlpack_on(tensor.into_dlpack_on(None).unwrap(), &producer) }
                .unwrap()
        } else {
            tensor.order_after(&producer).map(|()| tensor).unwrap()
        };
        assert_eq!(download(&tensor), [0x0101_0101; 2]);
    }
}

#[test]
fn the_host_waits_for_a_download_into_pinned_memory() {
    let driver = driver();
    let pinned = || {
        driver
            .queued_upload(&arange(&[4]))
            .to_device_with(Device::CudaPinned, &Options::new().stream(driver.busy_stream()))
    };
    let source = arange(&[4]).to_device(GPU).unwrap();
    let pending = || {
        source
            .to_device_with(Device::CudaPinned, &Options::new().stream(driver.busy_stream()))
            .unwrap()
    };
    assert_eq!(pinned().unwrap().as_slice::<i32>().unwrap(), VALUES);
    assert_eq!(pending().to_vec::<i32>().unwrap(), VALUES);
    assert_eq!(pending().into_arrow("x").unwrap().1.to_data().buffer::<i32>(0), VALUES);
    assert!(format!("{:?}", pending()).contains("[0, 1, 2, 3]"));
}

#[test]
fn a_source_is_neither_changed_nor_freed_before_its_upload_ends() {
    let driver = driver();
    for device in [Device::Cpu, Device::CudaPinned] {
        let mut source = arange(&[4]).to_device(device).unwrap();
        let first = driver.queued_upload(&source);
        source.as_mut_slice::<i32>().unwrap().fill(7);
        let second = driver.queued_upload(&source);
        drop(source);
        assert_eq!((download(&first), download(&second)), (VALUES.to_vec(), vec![7; 4]));
    }
}

#[test]
fn memory_is_reused_only_after_both_of_our_readers() {
    let driver = driver();
    let pool = Arc::new(Pool::with_source(1 << 20, Arc::new(CudaAllocator::device(0))));
    let source = arange(&[4]).to_device_with(GPU, &Options::new().allocator(pool.clone())).unwrap();
    let copies = [(); 2].map(|()| {
        source
            .to_device_with(Device::CudaPinned, &Options::new().stream(driver.busy_stream()))
            .unwrap()
    });
    std::thread::spawn(move || drop(source)).join().unwrap();

    // The later reader ends first, which must not be enough.
    copies[1].synchronize().unwrap();
    Tensor::zeros_in(&[4], DType::I32, GPU, pool.clone()).unwrap().synchronize().unwrap();
    assert_eq!(copies.map(|copy| download(&copy)), [VALUES; 2]);
    assert_eq!(pool.stats().used_bytes, 0);
}

#[test]
fn exported_memory_outlives_the_consumers_streams() {
    let driver = driver();
    for device in [GPU, Device::CudaPinned] {
        let export = arange(&[4]).to_device(device).unwrap().into_dlpack().unwrap();
        let readings = [(); 2].map(|()| Reading::queue(&driver.busy_stream(), data(&export), 4));
        drop(export);
        assert_eq!(readings.map(Reading::finish), [VALUES; 2]);
    }
    let tensor = arange(&[4]).to_device(GPU).unwrap();
    tensor.synchronize().unwrap();
    let reading = Reading::queue(&driver.busy_stream(), tensor.device_ptr().unwrap(), 4);
    drop(tensor);
    assert_eq!(reading.finish(), VALUES);
}

#[test]
fn a_slice_is_recovered_only_after_the_consumers_streams() {
    let driver = driver();
    let stream = driver.context.new_stream().unwrap();
    let tensor = Tensor::try_from(stream.clone_htod(&VALUES).unwrap()).unwrap();
    let reading = Reading::queue(&driver.busy_stream(), data(&tensor.to_dlpack().unwrap()), 4);
    let mut slice: CudaSlice<i32> = tensor.into_owner().unwrap();
    stream.memset_zeros(&mut slice).unwrap();
    stream.synchronize().unwrap();
    assert_eq!(reading.finish(), VALUES);
}

#[test]
fn the_default_stream_is_1_for_dlpack() {
    let driver = driver();
    let own = driver.context.new_stream().unwrap();
    let handles =
        [driver.context.default_stream(), driver.context.per_thread_stream(), own.clone()]
            .map(|stream| cuda::stream_handle(&stream));
    assert_eq!(handles, [1, 2, own.cu_stream() as usize]);
}

#[test]
fn a_transfer_takes_its_turn_among_a_consumers_work_on_the_default_stream() {
    let driver = driver();
    let theirs = driver.context.default_stream();
    let tensor = arange(&[4]).to_device(GPU).unwrap();
    let export = tensor.to_dlpack().unwrap();
    let set = |byte| {
        driver.context.bind_to_thread().unwrap();
        // SAFETY: as PyTorch would, whatever the flag says. Nothing borrows device memory.
        unsafe { result::memset_d8_async(data(&export) as u64, byte, 16, theirs.cu_stream()) }
            .unwrap()
    };
    set(3);
    assert_eq!(download(&tensor), [0x0303_0303; 4]);
    set(1);
    let copy =
        tensor.to_device_with(Device::CudaPinned, &Options::new().stream(driver.busy_stream()));
    set(2);
    theirs.synchronize().unwrap();
    assert_eq!(copy.unwrap().as_slice::<i32>().unwrap(), [0x0101_0101; 4]);
}

#[test]
fn pinned_memory_that_another_library_holds_is_free_again_when_its_upload_returns() {
    let driver = driver();
    let pinned = arange(&[4]).to_device(Device::CudaPinned).unwrap();
    let export = pinned.to_dlpack().unwrap();
    let uploaded = driver.queued_upload(&pinned);
    // SAFETY: as NumPy would. Nothing borrows the memory.
    unsafe { data(&export).cast_mut().write_bytes(0, 16) };
    assert_eq!(download(&uploaded), VALUES);
}

#[test]
fn a_frameworks_block_is_written_only_after_its_last_use_there() {
    use dlpark::ffi::{DLManagedTensorVersioned, DLTensor};
    use std::ffi::{c_char, c_int, c_void};
    thread_local! {
        static CACHED: std::cell::Cell<Option<dlpark::versioned::Dlpack>> = const { std::cell::Cell::new(None) };
    }
    unsafe extern "C" fn allocate(
        _: *mut DLTensor,
        out: *mut *mut DLManagedTensorVersioned,
        _: *mut c_void,
        _: Option<unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char)>,
    ) -> c_int {
        // SAFETY: the caller passes room for the result.
        unsafe { out.write(CACHED.take().unwrap().into_raw()) };
        0
    }
    let driver = driver();
    let block = arange(&[4]).to_device(GPU).unwrap().into_dlpack().unwrap();
    let last_use = Reading::queue(&driver.busy_stream(), data(&block), 4);
    CACHED.set(Some(block));
    // SAFETY: the block is no longer anyone's, but for the queued work.
    let allocator = unsafe { arrow_device::env::from_dlpack_allocator(Some(allocate)) }.unwrap();
    let zeros = Tensor::zeros_in(&[4], DType::I32, GPU, allocator).unwrap();
    let to_host = Options::new().allocator(Arc::new(arrow_device::VecAllocator::new()));
    let zeros = zeros.to_device_with(Device::Cpu, &to_host).unwrap();
    assert_eq!((download(&zeros), last_use.finish()), (vec![0; 4], VALUES.to_vec()));
}

#[test]
fn a_matrix_is_written_only_after_those_who_read_its_target() {
    let driver = driver();
    let mut out = arange(&[2, 2]).to_device(GPU).unwrap();
    let slow = Options::new().stream(driver.busy_stream());
    let earlier = out.to_device_with(Device::CudaPinned, &slow).unwrap();
    let zeros = Tensor::zeros(&[2, 2], DType::I32, GPU)
        .unwrap()
        .into_device_batch(["a", "b"], &Default::default());
    let table = arrow_device::Table::from_device_arrays(&[zeros.unwrap()]).unwrap();
    table.write_matrix(&mut out, &Options::new()).unwrap();
    assert_eq!((download(&out), download(&earlier)), (vec![0; 4], VALUES.to_vec()));
}
