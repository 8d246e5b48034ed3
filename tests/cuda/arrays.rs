//! Whole arrays on a device, and the C Device Data Interface.

use std::sync::Arc;

use arrow_array::{ArrayRef, Int32Array, RecordBatch, RecordBatchIterator};
use arrow_device::{
    ArrowOptions, ColumnKind, CopyPolicy, CopyReason, DType, Device, DeviceArray, DeviceStream,
    Error, Options, Tensor,
};
use cudarc::driver::{result, sys};

use crate::common::arrays::{CArray, every_type, gold_batches, slices, through_c};
use crate::common::{arange, batch};
use crate::{Driver, GPU, Reading, assert_error, download, driver};

fn upload(driver: &Driver, batch: &RecordBatch) -> DeviceArray {
    DeviceArray::from_record_batch(batch.clone())
        .unwrap()
        .to_device_with(GPU, &Options::new().stream(driver.busy_stream()))
        .unwrap()
}

fn back(array: &DeviceArray) -> RecordBatch {
    array.to_device(Device::Cpu).unwrap().to_record_batch().unwrap()
}

fn check_round_trips(batches: Vec<RecordBatch>) {
    let _driver = driver();
    for whole in batches {
        let on_device =
            DeviceArray::from_record_batch(whole.clone()).unwrap().to_device(GPU).unwrap();
        for rows in slices(whole.num_rows()) {
            let part = whole.slice(rows.start, rows.len());
            let uploaded =
                DeviceArray::from_record_batch(part.clone()).unwrap().to_device(GPU).unwrap();
            assert_eq!(back(&uploaded), part);
            assert_eq!(back(&through_c(through_c(uploaded))), part);
            let sliced_there = through_c(on_device.slice(rows).unwrap());
            assert_eq!(
                back(
                    &sliced_there
                        .to_device_with(GPU, &Options::new().copy(CopyPolicy::Always))
                        .unwrap()
                ),
                part
            );
        }
    }
}

#[test]
fn every_type_survives_the_device_and_the_c_interface() {
    check_round_trips(vec![every_type()]);
}

#[test]
#[ignore = "needs ARROW_DEVICE_TEST_DATA"]
fn arrows_integration_files_survive_the_device_and_the_c_interface() {
    check_round_trips(gold_batches());
}

#[test]
fn two_devices_pass_a_batch_along() {
    let driver = driver();
    let moved = through_c(upload(&driver, &every_type())).to_device(Device::Cuda(1)).unwrap();
    assert_eq!((moved.device(), back(&through_c(moved))), (Device::Cuda(1), every_type()));
}

#[test]
fn the_sync_event_points_to_an_event_that_covers_every_buffer() {
    let driver = driver();
    let consumer = driver.context.new_stream().unwrap();
    let lists = ArrowOptions::new().kind(ColumnKind::List);
    // One event from one upload, and two from values and offsets that travel on different streams.
    let one = || {
        upload(&driver, &batch([arange(&[2, 2]).into_arrow_with("x", &lists).unwrap()]))
            .column("x")
            .unwrap()
    };
    let two = || driver.queued_upload(&arange(&[2, 2])).into_device_array("x", &lists).unwrap();
    for array in [&one as &dyn Fn() -> DeviceArray, &two] {
        let (exported, _schema) = array().into_ffi().unwrap();
        let c = CArray::of(&exported);
        assert_eq!((c.device_type, c.device_id, c.reserved), (2, 0, [0; 3]));
        // SAFETY: this is how the specification has a consumer wait.
        unsafe {
            result::stream::wait_event(
                consumer.cu_stream(),
                *exported.sync_event().cast(),
                sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT,
            )
        }
        .unwrap();
        assert_eq!(Reading::queue(&consumer, c.array.buffer(1).cast(), 3).finish(), [0, 2, 4]);
        assert_eq!(
            Reading::queue(&consumer, c.array.child(0).buffer(1).cast(), 4).finish(),
            [0, 1, 2, 3]
        );

        let late = Reading::queue(&driver.busy_stream(), c.array.child(0).buffer(1).cast(), 4);
        drop(exported);
        assert_eq!(late.finish(), [0, 1, 2, 3]);
    }
}

#[test]
fn an_import_waits_for_the_sync_event() {
    let driver = driver();
    let columns = batch(["a", "b"].map(|name| arange(&[4]).into_arrow(name).unwrap()));
    let uploaded = upload(&driver, &columns);
    // The second column starts inside its allocation, so the import cannot know its owner.
    let tensor = through_c(uploaded.column("b").unwrap()).to_tensor(&Options::new()).unwrap();
    let elsewhere = Options::new().stream(driver.context.new_stream().unwrap());
    assert_eq!(download(&tensor.to_device_with(Device::Cpu, &elsewhere).unwrap()), [0, 1, 2, 3]);
}

#[test]
fn a_bitmap_sliced_at_an_odd_bit_arrives_aligned_padded_and_counted() {
    let driver = driver();
    let values: ArrayRef =
        Arc::new(Int32Array::from_iter((0..1000).map(|i| (i % 3 != 0).then_some(i))));
    let column = upload(&driver, &RecordBatch::try_from_iter([("x", values.slice(5, 7))]).unwrap())
        .column("x")
        .unwrap();
    assert_eq!(column.null_count(), Some(2));
    column.to_device(Device::Cpu).unwrap();

    let (exported, _schema) = column.into_ffi().unwrap();
    let c = &CArray::of(&exported).array;
    assert_eq!(
        (
            c.offset(),
            c.null_count(),
            c.buffer(0).addr() % 64,
            c.buffer(1).addr() - c.buffer(0).addr()
        ),
        (0, 2, 0, 64)
    );
    let words =
        Reading::queue(&driver.context.new_stream().unwrap(), c.buffer(0).cast(), 16).finish();
    assert_eq!((words[0], &words[1..]), (0b110_1101, &[0; 15][..]));
}

#[test]
fn columns_and_tensors_share_device_memory() {
    let driver = driver();
    let never = Options::new().copy(CopyPolicy::Never);
    for kind in [ColumnKind::FixedShapeTensor, ColumnKind::FixedSizeList, ColumnKind::List] {
        let tensor = driver.queued_upload(&arange(&[3, 2, 2]));
        let column = tensor
            .clone()
            .into_device_array("x", &ArrowOptions::new().kind(kind).copy(CopyPolicy::Never))
            .unwrap();
        let tail = through_c(column).slice(1..).unwrap().to_tensor(&never).unwrap();
        assert_eq!(
            (tail.shape(), tail.device_ptr()),
            (&[2, 2, 2][..], tensor.select(0, 1).unwrap().device_ptr())
        );
        assert_eq!(download(&tail), (4..12).collect::<Vec<_>>());
    }
}

#[test]
fn what_needs_a_copy_stays_on_the_device() {
    let driver = driver();
    let numbers = upload(&driver, &every_type()).column("ints").unwrap();
    assert_error!(numbers.to_tensor(&Options::new()), Error::Null { row: 1, .. });
    assert_error!(
        numbers.to_tensor(&Options::new().fill(0).copy(CopyPolicy::Never)),
        Error::CopyRequired { reason: CopyReason::Nulls, .. }
    );
    let filled = numbers.slice(..3).unwrap().to_tensor(&Options::new().fill(-1)).unwrap();
    assert_eq!((filled.device(), download(&filled)), (GPU, vec![0, -1, 2]));
    assert_eq!(
        download(
            &numbers
                .slice(2..4)
                .unwrap()
                .to_tensor(&Options::new().copy(CopyPolicy::Never))
                .unwrap()
        ),
        [2, 3]
    );

    let flags = Tensor::from(vec![true, false, true])
        .to_device(GPU)
        .unwrap()
        .into_device_array("x", &ArrowOptions::new())
        .unwrap();
    assert_eq!(
        (flags.device(), download(&flags.to_tensor(&Options::new().dtype(DType::I32)).unwrap())),
        (GPU, vec![1, 0, 1])
    );
    assert_error!(flags.to_arrow(), Error::NotOnHost { .. });
}

#[test]
fn a_stream_of_batches_goes_through_the_c_interface() {
    let _driver = driver();
    let batches = [every_type(), every_type().slice(3, 4)];
    let stream = DeviceStream::from_reader(
        RecordBatchIterator::new(batches.clone().map(Ok), batches[0].schema()),
        GPU,
    );
    // SAFETY: our own export.
    let arrays: Vec<_> =
        unsafe { DeviceStream::from_ffi(stream.into_ffi()) }.unwrap().map(Result::unwrap).collect();
    assert!(arrays.iter().all(|array| array.device() == GPU));
    assert_eq!(arrays.iter().map(back).collect::<Vec<_>>(), batches);
}

#[test]
fn pinned_memory_that_left_as_the_cpus_outlives_an_upload_from_it() {
    let driver = driver();
    let pinned = arange(&[4]).to_device(Device::CudaPinned).unwrap();
    let column = pinned.into_device_array("x", &ArrowOptions::new()).unwrap();
    let stream = DeviceStream::new(column.field().clone(), Device::Cpu, [Ok(column)]);
    let exported = crate::common::arrays::next_in_c(stream.into_ffi());
    let reading =
        Reading::queue(&driver.busy_stream(), CArray::of(&exported).array.buffer(1).cast(), 4);
    drop(exported);
    assert_eq!(reading.finish(), [0, 1, 2, 3]);
}

#[test]
fn pinned_memory_in_a_cpu_stream_is_waited_for() {
    let driver = driver();
    let there =
        upload(&driver, &batch([arange(&[4]).into_arrow("x").unwrap()])).column("x").unwrap();
    let pinned = there
        .to_device_with(Device::CudaPinned, &Options::new().stream(driver.busy_stream()))
        .unwrap();
    let stream =
        DeviceStream::new(pinned.field().clone(), Device::Cpu, [Ok(pinned.clone())]).into_ffi();
    let first = crate::common::arrays::next_in_c(stream);
    assert_eq!(
        // SAFETY: a CPU array of four integers.
        unsafe { std::slice::from_raw_parts(CArray::of(&first).array.buffer(1).cast::<i32>(), 4) },
        [0, 1, 2, 3]
    );
}
