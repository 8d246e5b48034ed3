//! Offsets, keys and shapes that foreign code has changed on the GPU are errors, and never followed.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use arrow_array::ffi::FFI_ArrowArray;
use arrow_array::types::{Int16Type, Int32Type};
use arrow_array::{
    Array, ArrayRef, DictionaryArray, FixedSizeListArray, LargeListArray, ListArray, ListViewArray,
    NullArray, StructArray,
};
use arrow_buffer::OffsetBuffer;
use arrow_device::{
    Allocator, Block, Column, CopyPolicy, CudaAllocator, DType, Device, DeviceArray, Error,
    Options, PadOptions, Ragged, Request, Side, Tensor,
};
use arrow_schema::{DataType, Field};

use crate::common::arange;
use crate::common::arrays::{CArray, other_writers};
use crate::{GPU, download, driver, outcome, overwrite};

/// The address and length of each buffer but the bitmaps, as a consumer finds them.
fn buffers(
    array: &FFI_ArrowArray,
    data: &arrow_data::ArrayData,
    all: &mut Vec<(*const u8, usize)>,
) {
    all.extend(
        data.buffers().iter().enumerate().map(|(index, it)| (array.buffer(index + 1), it.len())),
    );
    for (index, child) in data.child_data().iter().enumerate() {
        buffers(array.dictionary().unwrap_or_else(|| array.child(index)), child, all);
    }
}

fn upload(field: &Field, array: &ArrayRef) -> (DeviceArray, Vec<(*const u8, usize)>) {
    let there =
        DeviceArray::from_arrow(field.clone(), array.clone()).unwrap().to_device(GPU).unwrap();
    let mut all = Vec::new();
    buffers(&CArray::of(&there.clone().into_ffi().unwrap().0).array, &array.to_data(), &mut all);
    (there, all)
}

fn lists(rows: &[Option<&[i32]>]) -> ArrayRef {
    Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(
        rows.iter().map(|row| row.map(|row| row.iter().copied().map(Some))),
    ))
}

fn columns() -> Vec<(Field, ArrayRef, Options)> {
    let (pair, item) = (Some(&[1, 2][..]), |values: &ArrayRef| {
        Arc::new(Field::new_list_field(values.data_type().clone(), true))
    });
    let (pairs, flat) = (lists(&[pair; 4]), arange(&[4]).into_arrow("").unwrap().1);
    let offsets = || OffsetBuffer::from_lengths([2, 2]);
    let (last_is_null, singles) =
        (|| Some(vec![true, true, false].into()), OffsetBuffer::from_lengths([1; 3]));
    let six = arange(&[6]).into_arrow("").unwrap().1;
    let own: [ArrayRef; 8] = [
        Arc::new(ListArray::new(
            item(&six),
            OffsetBuffer::from_lengths([2; 3]),
            six.clone(),
            last_is_null(),
        )),
        Arc::new(ListArray::new(item(&pairs), singles, pairs.slice(0, 3), last_is_null())),
        Arc::new(ListViewArray::new(
            item(&six),
            vec![0, 2, 4].into(),
            vec![2; 3].into(),
            six,
            last_is_null(),
        )),
        pairs.clone(),
        Arc::new(ListArray::new(item(&pairs), offsets(), pairs.clone(), None)),
        Arc::new(ListArray::new(
            item(&pairs),
            offsets(),
            pairs.clone(),
            Some(vec![true, false].into()),
        )),
        Arc::new(ListViewArray::new(
            item(&flat),
            vec![2, 0, 1].into(),
            vec![2; 3].into(),
            flat,
            None,
        )),
        Arc::new(DictionaryArray::<Int16Type>::new(vec![3, 0, 1, 2].into(), pairs)),
    ];
    let own =
        own.map(|array| (Field::new("x", array.data_type().clone(), true), array, Options::new()));
    let others = other_writers().into_iter().map(|(batch, options)| {
        (batch.schema_ref().field(0).clone(), batch.column(0).clone(), options)
    });
    // An empty tensor's product is 0, whatever its other lengths are.
    let tensors = Ragged::new(arange(&[2]), vec![0, 2, 2].into()).unwrap();
    let shapes = Tensor::from_vec(vec![1, 2, 0, 0], &[2, 2]).unwrap();
    let (field, tensors) = tensors.with_shapes(shapes).unwrap().into_arrow("x").unwrap();
    own.into_iter()
        .chain([(field, tensors, Options::new())])
        .chain(others.filter(|it| !it.0.to_string().contains("indices")))
        .collect()
}

#[test]
fn each_changed_word_gives_the_hosts_result_or_its_error() {
    let (driver, mut errors) = (driver(), 0);
    let read = |address: *const u8, len| {
        driver.context.synchronize().unwrap();
        crate::Reading::queue(&driver.context.default_stream(), address.cast(), len).finish()
    };
    for (field, array, options) in columns() {
        let (there, buffers) = upload(&field, &array);
        let column = Column::new(field.clone(), [array.clone()]);
        let axes = column.pad(&PadOptions::new(), &options).unwrap().1.rank() - 1;
        let pad = |array: &DeviceArray| {
            let padding = PadOptions::new().lengths(&vec![9; axes]).truncate(Side::Right);
            Column::from_device_arrays(std::slice::from_ref(array))?
                .pad(&padding, &options)
                .map(|it| it.0)
        };
        let masked = |array: &DeviceArray| {
            Column::from_device_arrays(std::slice::from_ref(array))?
                .to_masked(&options.clone().copy(CopyPolicy::Never))
                .map(|it| it.0)
        };
        let words = buffers.iter().filter(|it| it.1 < 90).flat_map(|&(address, len)| {
            (0..len / 4).map(move |word| address.wrapping_add(4 * word))
        });
        for address in words {
            let original = read(address, 1)[0];
            // The last two change the ends of a list alike, so that only its place is wrong.
            let changes =
                [-1, 0, original + 1, original + 2, 2 * original, 1 << 30].map(|it| vec![it]);
            let is_last =
                buffers.iter().any(|it| it.0.wrapping_add(it.1) == address.wrapping_add(4));
            let shifts =
                [vec![64, 66], vec![1 << 20, (1 << 20) + 1], vec![1 << 20, (1 << 20) + 24]]
                    .into_iter()
                    .filter(|_| !is_last);
            for words in changes.into_iter().chain(shifts) {
                let before = read(address, words.len());
                overwrite(address.cast(), bytemuck::cast_slice(&words));
                let (here, label) = (
                    there.to_device(Device::Cpu).unwrap(),
                    format!("{field}: {before:?} to {words:?}"),
                );
                for options in
                    [options.clone().fill(0), options.clone().fill(0).copy(CopyPolicy::Always)]
                {
                    let expected = outcome(here.to_tensor(&options), Device::Cpu);
                    assert_eq!(outcome(there.to_tensor(&options), GPU), expected, "{label}");
                    errors += usize::from(expected.is_err());
                }
                for call in [&pad as &dyn Fn(&DeviceArray) -> _, &masked] {
                    // Arrow itself refuses an array whose first or last offset is wrong.
                    let found = outcome(call(&there), GPU);
                    if here.to_arrow().is_ok() {
                        assert_eq!(found, outcome(call(&here), Device::Cpu), "{label}");
                    }
                }
                overwrite(address.cast(), bytemuck::cast_slice(&before));
            }
        }
    }
    assert!(errors > 1000, "{errors}");
}

/// A null row's offsets are read only to see whether the rows are a view.
#[test]
fn offsets_of_a_null_row_that_point_nowhere_are_not_followed() {
    let _driver = driver();
    let pairs = lists(&[Some(&[1, 2][..]); 5]);
    let item = Arc::new(Field::new_list_field(pairs.data_type().clone(), true));
    let nulls = Some(vec![true, true, false, true, true].into());
    let array: ArrayRef =
        Arc::new(ListArray::new(item, OffsetBuffer::from_lengths([1; 5]), pairs, nulls));
    let (there, buffers) = upload(&Field::new("x", array.data_type().clone(), true), &array);
    let masked = |array: &DeviceArray, options: &Options| {
        Column::from_device_arrays(std::slice::from_ref(array))?.to_masked(options).map(|it| it.0)
    };
    let view = masked(&there, &Options::new()).unwrap();
    assert_eq!(view.device_ptr().unwrap().addr(), buffers[2].0.addr());

    let null_row = buffers[0].0.wrapping_add(2 * size_of::<i32>());
    overwrite(null_row.cast(), bytemuck::cast_slice(&[1 << 28, (1 << 28) + 1]));
    let (here, never) =
        (there.to_device(Device::Cpu).unwrap(), Options::new().copy(CopyPolicy::Never));
    let expected = masked(&here, &never).unwrap_err();
    assert_eq!(masked(&there, &never).unwrap_err().to_string(), expected.to_string());
}

/// Changes device memory at the moment that a result is allocated, which is between two kernels.
#[derive(Debug)]
struct Meddler(Mutex<Option<(usize, Vec<u8>)>>);

impl Allocator for Meddler {
    fn allocate(&self, request: &Request) -> Result<Block, Error> {
        if let Some((address, bytes)) = self.0.lock().unwrap().take() {
            overwrite(std::ptr::with_exposed_provenance(address), &bytes);
        }
        match request.device() {
            Device::Cpu => arrow_device::VecAllocator::new().allocate(request),
            _ => CudaAllocator::device(0).allocate(request),
        }
    }
}

fn meddling<T>(address: *const T, bytes: &[u8]) -> Options {
    Options::new().allocator(Arc::new(Meddler(Mutex::new(Some((
        address.expose_provenance(),
        bytes.to_vec(),
    ))))))
}

#[test]
fn a_mask_that_changes_once_it_is_counted_writes_no_more() {
    let _driver = driver();
    let mask = Tensor::from_vec(vec![true, false, false, false, false, false], &[3, 2])
        .unwrap()
        .to_device(GPU)
        .unwrap();
    let options = meddling(mask.device_ptr().unwrap(), &[1; 6]);
    let lists =
        Ragged::from_padded(&arange(&[3, 2]).to_device(GPU).unwrap(), &mask, &options).unwrap();
    assert_eq!((download(lists.values()), download(lists.offsets())), (vec![0], vec![0, 1, 1, 1]));
}

#[test]
fn offsets_that_change_once_they_are_measured_write_no_more() {
    let _driver = driver();
    let array = lists(&[Some(&[1, 2]), Some(&[3, 4])]);
    for pads in [false, true] {
        let (there, buffers) = upload(&Field::new("x", array.data_type().clone(), true), &array);
        let (column, options) = (
            Column::from_device_arrays(&[there]).unwrap(),
            meddling(buffers[0].0, &[0; 8]).dtype(DType::I32),
        );
        if pads {
            crate::assert_error!(
                column.pad(&PadOptions::new(), &options),
                Error::TooLong { row: 1, .. }
            );
        } else {
            // The host still has the offsets that were measured.
            let lists = column.to_ragged(&options.copy(CopyPolicy::Always)).unwrap();
            assert_eq!(download(lists.values()), [1, 2, 3, 4]);
        }
    }
}

/// A kernel cannot be interrupted, so the host takes a job whose few bytes stand for endless cells.
#[test]
fn cells_without_bytes_keep_no_kernel_busy() {
    let _driver = driver();
    let side = 1 << 24;
    let item = Arc::new(Field::new_list_field(DataType::Null, true));
    let cells = Arc::new(NullArray::new(side * side));
    let data = LargeListArray::new(item, OffsetBuffer::from_lengths([side * side]), cells, None);
    let shape = FixedSizeListArray::from_iter_primitive::<Int32Type, _, _>(
        [Some([Some(side as i32); 2])],
        2,
    );
    let parts = vec![("data", Arc::new(data) as ArrayRef), ("shape", Arc::new(shape))];
    let array: ArrayRef = Arc::new(StructArray::try_from(parts).unwrap());
    let metadata = [
        ("ARROW:extension:name", "arrow.variable_shape_tensor"),
        ("ARROW:extension:metadata", "{}"),
    ];
    let field = Field::new("x", array.data_type().clone(), true).with_metadata(HashMap::from(
        metadata.map(|(key, value)| (key.to_owned(), value.to_owned())),
    ));
    let there = DeviceArray::from_arrow(field, array).unwrap().to_device(GPU).unwrap();
    let padding = PadOptions::new().lengths(&[2, 2]).truncate(Side::Right);
    let options = Options::new().dtype(DType::I32).fill(7);
    let padded = Column::from_device_arrays(&[there]).unwrap().pad(&padding, &options);
    assert!(matches!(padded, Err(Error::OutOfMemory { device: Device::Cpu, .. })));
}
