//! The C Device Data Interface for CPU data, against Arrow's own plain interface.

mod common;

use std::sync::Arc;

use arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema, from_ffi, to_ffi};
use arrow_array::{Array, RecordBatch, StructArray};
use arrow_device::ffi::{ArrowDeviceArray, ArrowDeviceArrayStream};
use arrow_device::{
    ArrowOptions, CopyPolicy, Device, DeviceArray, DeviceStream, Error, Options, Pool,
};
use arrow_schema::{DataType, Field, UnionMode};
use common::arange;
use common::arrays::{CArray, every_type, gold_batches, slices, through_c};

fn check_round_trips(batches: Vec<RecordBatch>) {
    for whole in batches {
        for rows in slices(whole.num_rows()) {
            let part = whole.slice(rows.start, rows.len());
            let ours = DeviceArray::from_record_batch(part.clone()).unwrap();
            assert_eq!(through_c(ours.clone()).to_record_batch().unwrap(), part);
            assert_eq!(
                ours.to_device_with(Device::Cpu, &Options::new().copy(CopyPolicy::Always))
                    .unwrap()
                    .to_record_batch()
                    .unwrap(),
                part
            );
            let sliced =
                DeviceArray::from_record_batch(whole.clone()).unwrap().slice(rows).unwrap();
            assert_eq!(through_c(sliced).to_record_batch().unwrap(), part);

            let expected = StructArray::from(part).into_data();
            let (mut exported, schema) = ours.into_ffi().unwrap();
            let c = CArray::of(&exported);
            assert_eq!((c.device_type, c.device_id, c.sync_event.is_null()), (1, -1, true));
            assert_eq!(
                // SAFETY: a device array starts with a plain one.
                unsafe { from_ffi(FFI_ArrowArray::from_raw((&raw mut exported).cast()), &schema) }
                    .unwrap(),
                expected
            );

            let (theirs, schema) = to_ffi(&expected).unwrap();
            assert_eq!(
                // SAFETY: Arrow's own export.
                unsafe { DeviceArray::from_ffi(theirs.into(), &schema) }
                    .unwrap()
                    .to_arrow()
                    .unwrap()
                    .to_data(),
                expected
            );
        }
    }
}

#[test]
fn every_type_goes_both_ways() {
    check_round_trips(vec![every_type()]);
}

#[test]
#[ignore = "needs ARROW_DEVICE_TEST_DATA"]
fn arrows_integration_files_go_both_ways() {
    check_round_trips(gold_batches());
}

#[test]
fn a_vec_comes_back_from_the_c_device_interface() {
    let tensor = arange(&[2, 3]);
    let pointer = tensor.host_ptr();
    let column = through_c(tensor.into_device_array("x", &ArrowOptions::new()).unwrap());
    let tensor = column.to_tensor(&Options::new()).unwrap();
    drop(column);
    let values = tensor.into_vec::<i32>().unwrap();
    assert_eq!(Some(values.as_ptr().cast()), pointer);
}

#[test]
fn a_copy_carries_only_the_rows_in_view() {
    let whole = every_type();
    let bytes = |batch: RecordBatch| {
        let pool = Arc::new(Pool::new(0));
        let options = Options::new().copy(CopyPolicy::Always).allocator(pool.clone());
        let _copy = DeviceArray::from_record_batch(batch)
            .unwrap()
            .to_device_with(Device::Cpu, &options)
            .unwrap();
        pool.stats().used_bytes
    };
    let strings = arrow_array::StringArray::from_iter_values((0..1000).map(|_| "0123456789"));
    let lists = arange(&[1000, 4])
        .into_arrow_with("x", &ArrowOptions::new().kind(arrow_device::ColumnKind::List))
        .unwrap()
        .1;
    let long = RecordBatch::try_from_iter([("strings", Arc::new(strings) as _), ("lists", lists)])
        .unwrap();
    assert_eq!(bytes(long.slice(500, 2)), 4 * 64);
    assert!(bytes(whole.slice(12, 1)) < bytes(whole));
}

#[test]
fn a_moved_child_outlives_its_parent() {
    let (exported, _schema) =
        DeviceArray::from_record_batch(every_type()).unwrap().into_ffi().unwrap();
    // SAFETY: the specification lets a consumer move a child out of the table at the sixth word.
    let child = unsafe {
        FFI_ArrowArray::from_raw(
            *(&raw const exported).cast::<*const *mut FFI_ArrowArray>().add(6).read(),
        )
    };
    drop(exported);
    // SAFETY: the first column holds `i32`s.
    let child =
        unsafe { arrow_array::ffi::from_ffi_and_data_type(child, DataType::Int32) }.unwrap();
    assert_eq!(child, every_type().column(0).to_data());
}

#[test]
fn a_malformed_array_is_handed_back() {
    // Words of the structure: length, offset, buffers, children, device type.
    for (word, value) in [(0, -1), (0, i64::MAX), (0, 3), (2, -1), (3, 0), (3, 5), (4, 0), (11, 0)]
    {
        let (mut array, schema) = arange(&[2, 2])
            .into_device_array("x", &ArrowOptions::new())
            .unwrap()
            .into_ffi()
            .unwrap();
        // SAFETY: these words are integers, and each change is one that is checked.
        let (array, error) = unsafe {
            (&raw mut array).cast::<i64>().add(word).write(value);
            DeviceArray::from_ffi(array, &schema).unwrap_err().into_parts()
        };
        assert!(
            !array.is_released() && matches!(error, Error::Descriptor { .. } | Error::Overflow),
            "{error}"
        );
    }
    let deep = (0..65).fold(DataType::Int8, |child, _| DataType::new_list(child, true));
    for schema in [
        FFI_ArrowSchema::try_from(DataType::Int8).unwrap(),
        FFI_ArrowSchema::empty(),
        FFI_ArrowSchema::try_from(deep).unwrap(),
    ] {
        assert_error!(
            // SAFETY: a released array is valid.
            unsafe { DeviceArray::from_ffi(ArrowDeviceArray::empty(), &schema) },
            Error::Descriptor { .. } | Error::Limit { .. }
        );
    }
}

#[test]
fn other_devices_pass_through_unread() {
    let (mut array, schema) =
        DeviceArray::from_record_batch(every_type()).unwrap().into_ffi().unwrap();
    let strings = CArray::of(&array).array.child(3).buffer(2);
    // SAFETY: labels the memory as ROCm device 4, which nothing here can read.
    let imported = unsafe {
        (&raw mut array).cast::<[i64; 2]>().add(5).write([4, 10]);
        DeviceArray::from_ffi(array, &schema).unwrap()
    };
    assert_error!(imported.to_arrow(), Error::NotOnHost { .. });
    assert_error!(imported.to_device(Device::Cpu), Error::UnsupportedDevice { .. });
    let (array, _schema) = imported.into_ffi().unwrap();
    let c = CArray::of(&array);
    assert_eq!((c.device_type, c.device_id, c.array.child(3).buffer(2)), (10, 4, strings));
}

#[test]
fn a_stream_carries_its_arrays_and_then_its_error() {
    let array = || arange(&[2]).into_device_array("x", &ArrowOptions::new()).map_err(Error::from);
    #[derive(Debug)]
    struct Unprintable;
    impl std::error::Error for Unprintable {}
    impl std::fmt::Display for Unprintable {
        fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            panic!("no text")
        }
    }
    type Next = fn() -> Result<DeviceArray, Error>;
    let sources: [(Next, &str); 4] = [
        (|| Err(Error::External(Unprintable.into())), "panicked: no text"),
        (|| Err(Error::External("the disk is gone".into())), "the disk is gone"),
        (|| panic!("expected by this test"), "panicked"),
        (|| Ok(DeviceArray::from_record_batch(every_type())?), "its field says Int32"),
    ];
    for (second, text) in sources {
        let arrays = [array()].into_iter().chain(std::iter::once_with(second)).chain([array()]);
        let stream = DeviceStream::new(Field::new("x", DataType::Int32, true), Device::Cpu, arrays);
        // SAFETY: our own export.
        let mut stream = unsafe { DeviceStream::from_ffi(stream.into_ffi()) }.unwrap();
        assert_eq!(
            (stream.field().name().clone(), stream.next().unwrap().unwrap().len()),
            ("x".into(), 2)
        );
        assert!(stream.next().unwrap().unwrap_err().to_string().contains(text));
        assert!(stream.next().is_none());
    }
    assert_error!(
        // SAFETY: a released stream is valid.
        unsafe { DeviceStream::from_ffi(ArrowDeviceArrayStream::empty()) },
        Error::Descriptor { .. }
    );
}

#[test]
fn no_child_is_taken_for_another_type() {
    use arrow_array::{BinaryArray, MapArray, StringArray, UnionArray};
    let union = |types: [(i8, DataType); 2]| {
        let fields = types.map(|(id, data_type)| (id, Field::new("", data_type, true).into()));
        let mut children = vec![
            Arc::new(BinaryArray::from_vec(vec![&[0xFF]])) as _,
            Arc::new(StringArray::from(vec!["a"])) as _,
        ];
        children.rotate_left(fields[0].0 as usize);
        UnionArray::try_new(fields.into_iter().collect(), vec![0].into(), None, children).unwrap()
    };
    let map =
        |types| MapArray::new_from_strings(["key"].into_iter(), &union(types), &[0, 1]).unwrap();
    let field = |array: &dyn Array| Field::new("x", array.data_type().clone(), true);

    let lying = union([(0, DataType::Utf8), (1, DataType::Utf8)]);
    assert_error!(
        DeviceArray::from_arrow(field(&lying), Arc::new(lying)),
        Error::MalformedColumn { .. }
    );
    let honest = Arc::new(map([(0, DataType::Binary), (1, DataType::Utf8)]));
    let swapped = field(&map([(1, DataType::Utf8), (0, DataType::Binary)]));
    assert_error!(DeviceArray::from_arrow(swapped, honest.clone()), Error::MalformedColumn { .. });
    DeviceArray::from_arrow(field(&*honest), honest).unwrap();
}

#[test]
fn a_union_that_its_schema_relists_is_refused() {
    use arrow_array::{ArrayRef, BinaryArray, StringArray, UnionArray};
    let fields = [(0, DataType::Binary), (1, DataType::Utf8)]
        .map(|(id, data_type)| (id, Arc::new(Field::new(id.to_string(), data_type, true))));
    let children: Vec<ArrayRef> = vec![
        Arc::new(BinaryArray::from_vec(vec![&[0xFF]])),
        Arc::new(StringArray::from(vec!["a"])),
    ];
    let union =
        UnionArray::try_new(fields.iter().cloned().collect(), vec![1].into(), None, children);
    let union: ArrayRef = Arc::new(union.unwrap());
    let relisted = DataType::Union(fields.into_iter().rev().collect(), UnionMode::Sparse);
    let in_list = DataType::new_fixed_size_list(relisted.clone(), 1, true);
    for (array, data_type) in [(union.clone(), relisted), (common::fixed_list(union, 1), in_list)] {
        let schema = arrow_schema::Schema::new(vec![Field::new("x", data_type, true)]);
        let batch = RecordBatch::try_from_iter([("x", array)]).unwrap();
        let batch = batch.with_schema(schema.into()).unwrap();
        assert_error!(DeviceArray::from_record_batch(batch), Error::MalformedColumn { .. });
    }
}

#[test]
fn a_c_export_counts_as_a_foreign_writer() {
    let flags = arrow_device::Tensor::from(vec![true]);
    let array = flags.clone().into_device_array("x", &ArrowOptions::new().bool8(true)).unwrap();
    let export = array.into_ffi().unwrap();
    assert_error!(flags.as_slice::<bool>(), Error::ForeignWritable { .. });
    drop(export);
    assert_eq!(flags.as_slice::<bool>().unwrap(), [true]);
}

#[test]
fn a_move_does_not_pass_over_a_cast() {
    let array = DeviceArray::from_record_batch(every_type()).unwrap();
    for options in [Options::new().dtype(arrow_device::DType::F32), Options::new().fill(0)] {
        assert_error!(array.to_device_with(Device::Cpu, &options), Error::InvalidArgument { .. });
    }
}

#[cfg(not(feature = "cuda"))]
#[test]
fn cuda_without_the_feature_says_so() {
    assert_error!(arange(&[1]).to_device(Device::Cuda(0)), Error::CudaUnavailable { reason, .. } if reason.contains("`cuda` feature"));
}
