//! What only the stand-in can tell: which calls are made, and what a failing one leaves behind.

use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;

use arrow_device::{
    ArrowOptions, Column, CopyPolicy, CudaAllocator, DType, Device, DeviceArray, Error, Options,
    Order, PadOptions, Pool, Ragged, Table, Tensor,
};

use crate::common::arrays::{every_type, through_c};
use crate::common::{arange, batch};
use crate::stand_in::{count, during, set};
use crate::{GPU, Reading, data, download, driver};

#[test]
fn the_stand_in_shows_a_missing_wait() {
    let driver = driver();
    let export = driver.queued_upload(&arange(&[2])).into_dlpack_on(None).unwrap();
    let early = Reading::queue(&driver.busy_stream(), data(&export), 2).finish();
    assert_eq!(early, [i32::from_ne_bytes([0xCD; 4]); 2]);
}

#[test]
fn the_stand_in_faults_on_a_host_read() {
    let _driver = driver();
    let address = arange(&[1]).to_device(GPU).unwrap().device_ptr().unwrap();
    // SAFETY: the child only reads, which is meant to kill it, and exits without unwinding.
    let status = unsafe {
        let (child, mut status) = (libc::fork(), 0);
        if child == 0 {
            libc::signal(libc::SIGSEGV, libc::SIG_DFL);
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
            libc::_exit(address.cast::<i32>().read_volatile());
        }
        libc::waitpid(child, &raw mut status, 0);
        std::process::ExitStatus::from_raw(status)
    };
    assert_eq!(status.signal(), Some(libc::SIGSEGV));
}

#[test]
fn transfers_and_ordered_exports_do_not_block() {
    let driver = driver();
    let consumer = driver.busy_stream();
    let waits = || [c"cuEventSynchronize", c"cuStreamSynchronize", c"cuCtxSynchronize"].map(count);
    let before = waits();
    let uploaded = arange(&[100]).to_device(GPU).unwrap();
    let pinned = uploaded.to_device(Device::CudaPinned).unwrap();
    let _again = pinned.to_device(Device::Cuda(1)).unwrap();
    let _export = uploaded.clone().into_dlpack_on(Some(&consumer)).unwrap();
    let _array = DeviceArray::from_record_batch(every_type().project(&[0, 2, 5, 9]).unwrap())
        .unwrap()
        .to_device(GPU)
        .unwrap()
        .into_ffi()
        .unwrap();
    assert_eq!(waits(), before);
    assert_eq!(during(c"cu", || uploaded.clone().into_dlpack_on(None).unwrap()).0, 0);
}

#[test]
fn a_batch_is_one_allocation_and_one_transfer_of_the_rows_in_view() {
    let _driver = driver();
    let on_host = DeviceArray::from_record_batch(every_type()).unwrap();
    let (allocations, (copies, on_device)) =
        during(c"cuMemAlloc", || during(c"cuMemcpy", || on_host.to_device(GPU).unwrap()));
    assert_eq!((allocations, copies), (1, 1));
    assert_eq!(during(c"cuMemcpy", || on_device.to_device(Device::Cpu).unwrap()).0, 1);

    let images =
        DeviceArray::from_record_batch(batch([arange(&[2, 2, 2]).into_arrow("x").unwrap()]))
            .unwrap()
            .to_device(GPU)
            .unwrap();
    assert_eq!(
        during(c"cu", || images.column("x").unwrap().to_tensor(&Options::new()).unwrap()).0,
        0
    );
}

#[test]
fn staging_is_reused_and_bounded() {
    let _driver = driver();
    let large = Tensor::zeros(&[100 << 20], DType::U8, Device::Cpu).unwrap();
    let (pinned, (copies, _on_device)) =
        during(c"cuMemHostAlloc", || during(c"cuMemcpyHtoD", || large.to_device(GPU).unwrap()));
    assert!(copies == 7 && (2..=4).contains(&pinned), "{copies} copies through {pinned} blocks");
    assert!(count(c"queued") > 1);
}

/// Arrow C++ reads a string array's last offset before it looks at the event.
#[test]
fn an_export_of_strings_has_its_offsets_ready() {
    let driver = driver();
    let strings = DeviceArray::from_record_batch(every_type()).unwrap().column("strings").unwrap();
    let there = strings.to_device_with(GPU, &Options::new().stream(driver.busy_stream())).unwrap();
    let (exported, _) = there.into_ffi().unwrap();
    let offsets = crate::common::arrays::CArray::of(&exported).array.buffer(1);
    assert_eq!(Reading::queue(&driver.busy_stream(), offsets.cast(), 4).finish(), [0, 0, 0, 10]);
}

#[test]
fn zero_elements_need_no_driver_call() {
    let _driver = driver();
    let (calls, ()) = during(c"cu", || {
        let empty = arange(&[0, 3]).to_device(GPU).unwrap();
        assert_eq!((empty.device(), download(&empty)), (GPU, vec![]));
        assert!(data(&empty.to_dlpack().unwrap()).is_null());
        let column = through_c(empty.into_device_array("x", &ArrowOptions::new()).unwrap());
        assert_eq!(column.to_tensor(&Options::new()).unwrap().shape(), [0, 3]);
        assert_eq!(column.to_device(Device::Cpu).unwrap().len(), 0);
    });
    assert_eq!(calls, 0);
}

#[test]
fn failing_each_call_in_turn_gives_an_error_or_the_right_values_and_leaks_nothing() {
    let driver = driver();
    let stream = driver.busy_stream();
    let columns = every_type().project(&[0, 3, 5]).unwrap();
    let scenario = || -> Result<(), Error> {
        let pool = Arc::new(Pool::with_source(1 << 20, Arc::new(CudaAllocator::device(0))));
        let there = arange(&[3, 3]).to_device(Device::CudaPinned)?.to_device(GPU)?;
        let export = there
            .select(1, 1)?
            .to_device(Device::Cuda(1))?
            .to_device(GPU)?
            .into_dlpack_on(Some(&stream))?;
        // SAFETY: our own export.
        let column = unsafe { Tensor::from_dlpack_on(export, &stream) }?;
        assert_eq!(column.to_device(Device::Cpu)?.to_vec::<i32>()?, [1, 4, 7]);
        let zeros = Tensor::zeros(&[2], DType::I32, GPU)?
            .slice(0, .., -1)?
            .contiguous_with(&Options::new().copy(CopyPolicy::Always))?;
        assert_eq!(zeros.to_device(Device::Cpu)?.to_vec::<i32>()?, [0, 0]);

        let batch = DeviceArray::from_record_batch(every_type().project(&[0, 9, 12]).unwrap())?
            .to_device(GPU)?;
        let (lists, filled) = (
            Column::from_device_arrays(&[batch.column("lists")?.slice(2..4)?])?,
            Options::new().fill(9),
        );
        let (values, mask) = lists.pad(&PadOptions::new(), &filled)?;
        let lists = Ragged::from_padded(&values, &mask, &Options::new())?
            .into_device_array("x", &ArrowOptions::new())?;
        let first = lists.slice(..1)?.to_tensor(&Options::new())?.to_device(Device::Cpu)?;
        let matrix = Table::from_device_arrays(&[batch])?
            .select(["ints", "pairs"])?
            .to_matrix(Order::RowMajor, &filled)?;
        let rows = matrix
            .slice(0, 1..3, 1)?
            .to_device_with(Device::Cpu, &Options::new().dtype(DType::U8))?;
        assert_eq!(
            (first.to_vec::<i32>()?, rows.to_vec::<u8>()?),
            (vec![2], vec![9, 9, 9, 2, 2, 9])
        );

        // A block that was reused while its consumer reads it would give that the next one's zeros.
        let pooled = arange(&[2]).to_device_with(GPU, &Options::new().allocator(pool.clone()))?;
        let export = pooled.into_dlpack_on(Some(&stream))?;
        set(c"pause", 1);
        let reading = Reading::queue(&stream, data(&export), 2);
        set(c"pause", 0);
        drop(export);
        let zeros =
            Tensor::zeros_in(&[2], DType::I32, GPU, pool.clone()).and_then(|it| it.synchronize());
        set(c"pause", 1);
        assert_eq!(reading.finish(), [0, 1]);
        set(c"pause", 0);
        zeros?;

        let (array, schema) =
            DeviceArray::from_record_batch(columns.clone())?.to_device(GPU)?.into_ffi()?;
        assert_eq!(
            // SAFETY: our own export.
            unsafe { DeviceArray::from_ffi(array, &schema) }?
                .to_device(Device::Cpu)?
                .to_record_batch()?,
            columns
        );
        Ok(())
    };
    scenario().unwrap();
    let mut errors = 0;
    for call in 0.. {
        arrow_device::release_cuda_staging();
        set(c"fail", call);
        let outcome = scenario();
        arrow_device::release_cuda_staging();
        let unused = set(c"fail", -1) == 1;
        assert_eq!(
            [c"violations", c"allocations", c"events"].map(count),
            [0; 3],
            "call {call}: {outcome:?}"
        );
        match outcome {
            Ok(()) if unused => break,
            Ok(()) => {}
            Err(Error::Cuda { .. } | Error::OutOfMemory { .. }) => errors += 1,
            Err(error) => panic!("call {call}: {error}"),
        }
    }
    assert!(errors > 300, "{errors}");
}

#[test]
fn an_upload_that_fails_has_stopped_reading_another_librarys_memory() {
    let _driver = driver();
    let pinned = arange(&[4]).to_device(Device::CudaPinned).unwrap();
    let _theirs = pinned.to_dlpack().unwrap();
    let failed_late = |call| {
        arrow_device::release_cuda_staging();
        set(c"fail", call);
        let upload = pinned.to_device(GPU);
        set(c"fail", -1);
        matches!(upload, Err(Error::Cuda { call: "cuEventRecord", .. }))
    };
    assert!((0..40).any(failed_late));
    assert_eq!(count(c"queued"), 0);
}

#[test]
fn a_copy_needs_a_stream_of_either_of_its_devices() {
    let driver = driver();
    let options = Options::new().stream(driver.busy_stream());
    crate::common::says(
        arange(&[2]).to_device_with(Device::Cuda(1), &options),
        "use one of either device",
    );
    assert_eq!(download(&arange(&[2]).to_device_with(GPU, &options).unwrap()), [0, 1]);
}

#[test]
fn a_failed_call_hands_the_input_back() {
    let driver = driver();
    let slice = driver.busy_stream().clone_htod(&[1, 2]).unwrap();
    set(c"fail", 0);
    let rejected = Tensor::try_from(slice).unwrap_err();
    assert_eq!(rejected.to_string(), "cuCtxGetCurrent failed with CUDA_ERROR_UNKNOWN (999)");
    let tensor =
        Tensor::try_from(rejected.into_inner()).unwrap().to_device(Device::Cuda(1)).unwrap();
    set(c"fail", 0);
    assert_eq!(download(&tensor.into_dlpack().err().unwrap().into_inner()), [1, 2]);
}

#[test]
fn managed_memory_is_refused_where_the_host_could_fault_on_it() {
    let _driver = driver();
    set(c"attribute", 0);
    let [managed, pinned] =
        [Device::CudaManaged, Device::CudaPinned].map(|it| Tensor::zeros(&[1], DType::U8, it));
    set(c"attribute", 1);
    crate::assert_error!(managed, Error::CudaUnavailable { reason, .. } if reason.contains("pinned"));
    assert_eq!(pinned.unwrap().to_vec::<u8>().unwrap(), [0]);
}

/// The kernels are loaded in the primary context, from which another's memory is out of reach.
#[test]
fn a_slice_or_stream_of_another_context_goes_by_way_of_the_host() {
    let _driver = driver();
    // SAFETY: the stand-in's contexts are never destroyed. This one is the first GPU's own, though cudarc
    // does not take it for the primary one.
    let context = unsafe {
        cudarc::driver::CudaContext::from_raw_context(0, 0, std::ptr::without_provenance_mut(1))
    };
    let stream = context.unwrap().default_stream();
    let theirs = Tensor::try_from(stream.clone_htod(&[1, 2]).unwrap()).unwrap();
    let ours = Tensor::from(vec![1, 2]).to_device(GPU).unwrap();
    let (launches, ()) = during(c"cuLaunchKernel", || {
        for (tensor, options) in [(theirs, Options::new()), (ours, Options::new().stream(stream))] {
            assert_eq!(
                download(&tensor.slice(0, .., -1).unwrap().contiguous_with(&options).unwrap()),
                [2, 1]
            );
            let column = Column::from_device_arrays(&[tensor
                .into_device_array("x", &ArrowOptions::new())
                .unwrap()]);
            assert_eq!(download(&column.unwrap().take(&[1, 0], &options).unwrap()), [2, 1]);
        }
    });
    assert_eq!(launches, 0);
}
