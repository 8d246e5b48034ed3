//! A drop waits for nothing, and its memory is freed or reused only once the GPU is done with it.

use std::sync::Arc;

use arrow_device::loader::{Loader, LoaderOptions};
use arrow_device::{
    Allocator, Block, CudaAllocator, DType, Device, Error, Options, Pool, Request, Table, Tensor,
};

use crate::common::{Counter, arange, batch};
use crate::stand_in::{count, set};
use crate::{GPU, Reading, data, driver};

fn waits() -> u64 {
    [c"cuEventSynchronize", c"cuStreamSynchronize", c"cuCtxSynchronize"].map(count).iter().sum()
}

/// The inner elements of a flat tensor, as another library would export them.
fn foreign(tensor: &Tensor, release: impl FnOnce() + Send + 'static) -> Tensor {
    use dlpark::ffi::DLManagedTensorVersioned as Managed;
    type Held = (Tensor, Box<dyn FnOnce() + Send>, Box<[i64; 2]>);
    unsafe extern "C" fn delete(managed: *mut Managed) {
        // SAFETY: both are the boxes from below, and this is called once.
        unsafe { Box::from_raw(Box::from_raw(managed).manager_ctx.cast::<Held>()).1() }
    }
    let own = tensor.slice(0, 1.., 1).unwrap().to_dlpack().unwrap();
    let mut held: Box<Held> =
        Box::new((tensor.clone(), Box::new(release), Box::new([tensor.len() as i64 - 1, 1])));
    // SAFETY: the header is a copy of ours, and what it points to lives until its deleter runs.
    unsafe {
        let mut managed = Managed { deleter: Some(delete), ..own.as_ptr().read() };
        (managed.dl_tensor.shape, managed.dl_tensor.strides) =
            (&raw mut held.2[0], &raw mut held.2[1]);
        managed.manager_ctx = Box::into_raw(held).cast();
        Tensor::from_dlpack(
            dlpark::versioned::Dlpack::from_raw(Box::into_raw(Box::new(managed))).unwrap(),
        )
        .unwrap()
    }
}

fn pool() -> Arc<Pool> {
    Arc::new(Pool::with_source(1 << 20, Arc::new(CudaAllocator::device(0))))
}

#[test]
fn a_dropped_export_is_reused_once_its_consumer_is_done() {
    let (driver, pool) = (driver(), pool());
    let upload =
        || arange(&[4]).to_device_with(GPU, &Options::new().allocator(pool.clone())).unwrap();
    let export = upload().into_dlpack().unwrap();
    let (address, reading) =
        (data(&export), Reading::queue(&driver.busy_stream(), data(&export), 4));
    let before = waits();
    drop(export);
    let other = Tensor::zeros_in(&[4], DType::I32, GPU, pool.clone()).unwrap();
    assert_eq!((waits(), pool.stats().hits, pool.stats().used_bytes), (before, 0, 128));
    other.synchronize().unwrap();
    assert_eq!(reading.finish(), [0, 1, 2, 3]);
    driver.context.synchronize().unwrap();
    assert_eq!(upload().device_ptr(), Some(address));
}

#[test]
fn trimming_and_a_lack_of_memory_wait_for_dropped_blocks() {
    let (_driver, pool) = (driver(), pool());
    drop(Tensor::zeros_in(&[100], DType::U8, GPU, pool.clone()).unwrap());
    pool.trim(0);
    assert_eq!((pool.stats().used_bytes, count(c"allocations")), (0, 0));

    set(c"capacity", 1500);
    let plain = (0..3).try_for_each(|_| Tensor::zeros(&[1000], DType::U8, GPU).map(drop));
    let pooled = (0..3).try_for_each(|it| {
        Tensor::zeros_in(&[800 + 128 * it], DType::U8, GPU, pool.clone()).map(drop)
    });
    let too_much = Tensor::zeros(&[2000], DType::U8, GPU);
    set(c"capacity", 0);
    plain.and(pooled).unwrap();
    crate::assert_error!(too_much, Error::OutOfMemory { .. });
}

#[test]
fn what_waits_is_bounded() {
    let (driver, before) = (driver(), waits());
    let stream = driver.busy_stream();
    for dropped in 1..=6 {
        let block = Block::allocate(
            &Request::new(&[128 << 20], DType::U8, GPU).unwrap(),
            Arc::new(CudaAllocator::device(0)),
        );
        // SAFETY: nothing reads the bytes.
        let buffer = unsafe { block.unwrap().assume_init() };
        let address = buffer.device_ptr().unwrap() as u64;
        driver.context.bind_to_thread().unwrap();
        // SAFETY: the block has this byte.
        unsafe { cudarc::driver::result::memset_d8_async(address, 0, 1, stream.cu_stream()) }
            .unwrap();
        drop(buffer);
        assert_eq!(
            (count(c"bytes"), waits() > before),
            (dropped.min(5) * (128 << 20), dropped > 5)
        );
    }
}

#[test]
fn a_loop_that_only_imports_is_bounded_too() {
    let (driver, released) = (driver(), Counter::default());
    let theirs = Tensor::zeros(&[200 << 20], DType::U8, GPU).unwrap();
    let stream = driver.busy_stream();
    for imported in 1..=6 {
        let import = foreign(&theirs, released.callback());
        assert!(imported - released.get() <= 3);
        let export = import.into_dlpack_on(Some(&stream)).unwrap();
        driver.context.bind_to_thread().unwrap();
        // SAFETY: the tensor has this byte, and nothing reads it.
        unsafe {
            cudarc::driver::result::memset_d8_async(data(&export) as u64, 0, 1, stream.cu_stream())
        }
        .unwrap();
    }
}

#[test]
fn a_users_callback_runs_when_the_gpu_is_done_and_before_the_drop_returns() {
    let (driver, released) = (driver(), Counter::default());
    let request = Request::new(&[4], DType::I32, GPU).unwrap();
    let hook = released.callback();
    let buffer = CudaAllocator::device(0)
        .allocate(&request)
        .unwrap()
        .on_release(|_| hook())
        .into_zeroed()
        .unwrap();
    buffer.synchronize().unwrap();
    let reading = Reading::queue(&driver.busy_stream(), buffer.device_ptr().unwrap(), 4);
    drop(buffer);
    assert_eq!((released.get(), count(c"queued"), reading.finish()), (1, 0, vec![0; 4]));
}

#[test]
fn a_copy_that_cannot_fail_waits_for_nothing() {
    let driver = driver();
    let batch = driver
        .queued_upload(&arange(&[40, 40]))
        .into_device_batch((0..40).map(|it| it.to_string()), &Default::default())
        .unwrap();
    let (before, wide) = (waits(), Options::new().dtype(DType::F64));
    let column = arrow_device::Column::from_device_arrays(&[
        batch.column("0").unwrap(),
        batch.column("1").unwrap(),
    ])
    .unwrap();
    drop((column.to_tensor(&wide).unwrap(), column.take(&[3, 70], &wide).unwrap()));
    drop(
        Table::from_device_arrays(&[batch]).unwrap().to_matrix(Default::default(), &wide).unwrap(),
    );
    assert_eq!(waits(), before);
}

/// The consumer never waits, so only the loader keeps the host from running ahead.
#[test]
fn a_steady_loader_neither_allocates_nor_waits_for_the_context() {
    let driver = driver();
    let trainer = driver.busy_stream();
    for (width, steps, shuffle, prefetch) in
        [(4, 40, true, 0), (4, 40, true, 2), (4, 400, false, 0), (35 << 20, 11, true, 0)]
    {
        // Every batch is the same rows, so that a large one costs little memory.
        let rows = batch([Tensor::zeros(&[1, width], DType::I32, Device::Cpu)
            .unwrap()
            .into_arrow("x")
            .unwrap()]);
        let options = LoaderOptions::new(1).shuffle(shuffle).prefetch(prefetch).device(GPU);
        let mut loader =
            Loader::from_table(Table::from_batches(&vec![rows; steps]).unwrap(), options).unwrap();
        let (contexts, mut allocations) = (count(c"cuCtxSynchronize"), Vec::new());
        for batch in loader.epoch(0).unwrap() {
            let export =
                batch.unwrap().remove("x").unwrap().into_dlpack_on(Some(&trainer)).unwrap();
            driver.context.bind_to_thread().unwrap();
            // SAFETY: the export is writable.
            unsafe {
                cudarc::driver::result::memset_d8_async(
                    data(&export) as u64,
                    1,
                    4,
                    trainer.cu_stream(),
                )
            }
            .unwrap();
            allocations.push(
                [c"cuMemAlloc", c"cuMemHostAlloc", c"cuMemFree"].map(count).iter().sum::<u64>(),
            );
        }
        // With a thread, the most batches that are in flight at once depends on its timing.
        let late = allocations[steps - 1] - allocations[steps * 2 / 3];
        assert!(late <= prefetch as u64, "{late} for a width of {width}");
        assert_eq!(count(c"cuCtxSynchronize"), contexts);
    }
}

#[test]
fn prefetching_goes_on_while_a_graph_is_captured() {
    let _driver = driver();
    let table = Table::from(batch([arange(&[100]).into_arrow("x").unwrap()]));
    let mut loader =
        Loader::from_table(table, LoaderOptions::new(10).shuffle(true).prefetch(10).device(GPU))
            .unwrap();
    let start = std::time::Instant::now();
    // The loader's thread finds this among the dropped blocks.
    let export = Tensor::zeros(&[4], DType::U8, GPU).unwrap().into_dlpack().unwrap();
    let before = count(c"cuMemAlloc");
    set(c"capturing", 1);
    drop(export);
    let epoch = loader.epoch(0).unwrap();
    while count(c"cuMemAlloc") < before + 10 && start.elapsed().as_secs() < 60 {
        std::thread::yield_now();
    }
    set(c"capturing", 0);
    assert_eq!((count(c"cuMemAlloc") - before, epoch.map(Result::unwrap).count()), (10, 10));
}

#[test]
fn taking_batches_leaves_a_capture_valid() {
    let _driver = driver();
    let table = Table::from(batch([arange(&[100]).into_arrow("x").unwrap()]));
    let mut loader =
        Loader::from_table(table, LoaderOptions::new(10).shuffle(true).device(GPU)).unwrap();
    set(c"capturing", 1);
    let batches = loader.epoch(0).unwrap().collect::<Result<Vec<_>, _>>();
    set(c"capturing", 0);
    assert_eq!((batches.unwrap().len(), count(c"violations")), (10, 0));
}

#[test]
fn a_drop_on_another_thread_leaves_a_capture_valid() {
    let (driver, pool, released) = (driver(), pool(), Counter::default());
    // The tensor is the last holder of a pool that has an idle block.
    drop(Tensor::zeros_in(&[400], DType::I32, GPU, pool.clone()).unwrap());
    driver.context.synchronize().unwrap();
    let pooled = Tensor::zeros_in(&[4], DType::I32, GPU, pool).unwrap();
    let [idle, theirs] = [0; 2].map(|_| Tensor::zeros(&[4], DType::I32, GPU).unwrap());
    driver.context.synchronize().unwrap();
    let import = foreign(&theirs, released.callback());
    let copy = import.contiguous_with(&Options::new().dtype(DType::F64)).unwrap();
    let exports = [pooled, copy].map(|it| it.into_dlpack_on(None).unwrap()).map(|it| {
        // SAFETY: our own export, which nothing reads.
        unsafe { Tensor::from_dlpack(it) }.unwrap()
    });
    let before = waits();
    set(c"capturing", 1);
    std::thread::spawn(move || drop((idle, import, exports))).join().unwrap();
    set(c"capturing", 0);
    assert_eq!((released.get(), waits()), (0, before));
    arrow_device::release_cuda_staging();
    assert_eq!((released.get(), count(c"violations")), (1, 0));
}

#[test]
fn a_pool_over_a_users_allocator_waits_too() {
    #[derive(Debug)]
    struct Hooked;
    impl Allocator for Hooked {
        fn allocate(&self, request: &Request) -> Result<Block, Error> {
            Ok(CudaAllocator::device(0).allocate(request)?.on_release(drop))
        }
    }
    let (_driver, pool) = (driver(), Arc::new(Pool::with_source(1 << 20, Arc::new(Hooked))));
    drop(Tensor::zeros_in(&[4], DType::U8, GPU, pool.clone()).unwrap());
    assert_eq!((count(c"queued"), pool.stats().idle_bytes), (0, 64));
}
