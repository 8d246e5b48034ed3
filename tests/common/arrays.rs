//! Arrays of every type, and C's view of the device interface.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::Arc;

use arrow_array::builder::{Int32Builder, MapBuilder, StringBuilder};
use arrow_array::ffi::FFI_ArrowArray;
use arrow_array::types::{Int8Type, Int16Type, Int32Type};
use arrow_array::*;
use arrow_buffer::NullBuffer;
use arrow_device::ffi::{ArrowDeviceArray, ArrowDeviceArrayStream};
use arrow_device::{DType, DeviceArray, Options};
use arrow_schema::{DataType, Field, UnionFields};

const ROWS: i32 = 19;

/// Every physical layout that Arrow has, with nulls.
pub fn every_type() -> RecordBatch {
    let some = || (0..ROWS).map(|i| (i % 4 != 1).then_some(i));
    let words = || some().map(|i| i.map(|i| "wörd".repeat(i as usize % 6)));
    let lists = || some().map(|i| i.map(|i| (0..i % 3).map(move |j| (j != 1).then_some(i))));
    let ints: ArrayRef = Arc::new(Int32Array::from_iter(some()));
    let strings: ArrayRef = Arc::new(StringArray::from_iter(words()));
    let fields = [Field::new("a", DataType::Int32, true), Field::new("b", DataType::Utf8, true)];
    let both = vec![ints.clone(), strings.clone()];
    let nulls = Some(NullBuffer::from_iter((0..ROWS).map(|i| i % 5 != 0)));
    let union = |offsets| {
        let fields = UnionFields::try_new([0, 1], fields.clone()).unwrap();
        Arc::new(
            UnionArray::try_new(
                fields,
                (0..ROWS).map(|i| (i % 3 == 0).into()).collect(),
                offsets,
                both.clone(),
            )
            .unwrap(),
        )
    };
    let mut map = MapBuilder::new(None, StringBuilder::new(), Int32Builder::new());
    for i in some() {
        map.keys().append_value("key");
        map.values().append_option(i);
        map.append(i != Some(2)).unwrap();
    }
    let item = Arc::new(Field::new_list_field(DataType::Utf8, true));
    let views = ListViewArray::new(
        item,
        (0..ROWS).map(|i| i * 7 % 17).collect(),
        (0..ROWS).map(|i| i % 3).collect(),
        strings.clone(),
        nulls.clone(),
    );
    let columns: [(&str, ArrayRef); 19] = [
        ("ints", ints.clone()),
        ("nothing", Arc::new(NullArray::new(ROWS as usize))),
        ("flags", Arc::new(BooleanArray::from_iter(some().map(|i| i.map(|i| i % 3 == 0))))),
        ("strings", strings.clone()),
        ("large strings", Arc::new(LargeStringArray::from_iter(words()))),
        ("string views", Arc::new(StringViewArray::from_iter(words()))),
        ("short views", Arc::new(StringViewArray::from_iter(some().map(|i| i.map(|_| "a"))))),
        ("decimals", Arc::new(Decimal128Array::from_iter(some().map(|i| i.map(i128::from))))),
        (
            "binary",
            Arc::new(
                FixedSizeBinaryArray::try_from_sparse_iter_with_size(
                    some().map(|i| i.map(|i| [i as u8; 3])),
                    3,
                )
                .unwrap(),
            ),
        ),
        ("lists", Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(lists()))),
        ("large lists", Arc::new(LargeListArray::from_iter_primitive::<Int32Type, _, _>(lists()))),
        ("list views", Arc::new(views)),
        (
            "pairs",
            Arc::new(FixedSizeListArray::from_iter_primitive::<Int32Type, _, _>(
                some().map(|i| i.map(|i| [Some(i), None])),
                2,
            )),
        ),
        ("structs", Arc::new(StructArray::new(fields.to_vec().into(), both.clone(), nulls))),
        ("map", Arc::new(map.finish())),
        ("sparse", union(None)),
        ("dense", union(Some((0..ROWS).collect()))),
        (
            "dictionary",
            Arc::new(DictionaryArray::<Int8Type>::new(
                some().map(|i| i.map(|i| i as i8 / 2)).collect(),
                strings.clone(),
            )),
        ),
        (
            "runs",
            Arc::new(
                RunArray::<Int16Type>::try_new(
                    &vec![2, 3, 11, ROWS as i16].into(),
                    &strings.slice(0, 4),
                )
                .unwrap(),
            ),
        ),
    ];
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let schema = batch
        .schema()
        .as_ref()
        .clone()
        .with_metadata(HashMap::from([("made by".to_owned(), "a test".to_owned())]));
    batch.with_schema(schema.into()).unwrap()
}

/// The batches of Arrow's integration files.
pub fn gold_batches() -> Vec<RecordBatch> {
    let paths = std::fs::read_dir(super::test_data("arrow-gold"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let mut batches = Vec::new();
    for path in
        paths.filter(|path| path.extension().is_some_and(|extension| extension == "arrow_file"))
    {
        let reader =
            arrow_ipc::reader::FileReader::try_new(std::fs::File::open(path).unwrap(), None)
                .unwrap();
        batches.push(RecordBatch::new_empty(reader.schema()));
        batches.extend(reader.map(Result::unwrap));
    }
    assert!(batches.len() > 60);
    batches
}

/// All rows, none, and parts that start and end inside a byte.
pub fn slices(rows: usize) -> impl Iterator<Item = Range<usize>> {
    [0..rows, 0..1, 1..rows, 3..rows / 2 + 1, 8..rows, 5..5]
        .into_iter()
        .filter(move |range| range.start <= range.end && range.end <= rows)
}

pub fn through_c(array: DeviceArray) -> DeviceArray {
    let (array, schema) = array.into_ffi().unwrap();
    // SAFETY: our own export.
    unsafe { DeviceArray::from_ffi(array, &schema) }.unwrap()
}

/// `ArrowDeviceArray` as the specification declares it.
#[repr(C)]
pub struct CArray {
    pub array: FFI_ArrowArray,
    pub device_id: i64,
    pub device_type: i32,
    pub sync_event: *mut c_void,
    pub reserved: [i64; 3],
}

impl CArray {
    pub fn of(array: &ArrowDeviceArray) -> &Self {
        // SAFETY: both are the same C structure.
        unsafe { &*std::ptr::from_ref(array).cast() }
    }
}

/// Calls a stream's `get_next` as C would.
pub fn next_in_c(mut stream: ArrowDeviceArrayStream) -> ArrowDeviceArray {
    type GetNext =
        unsafe extern "C" fn(*mut ArrowDeviceArrayStream, *mut ArrowDeviceArray) -> c_int;
    let (raw, mut array) = (&raw mut stream, ArrowDeviceArray::empty());
    // SAFETY: `get_next` is the structure's third word.
    assert_eq!(unsafe { raw.cast::<GetNext>().add(2).read()(raw, &raw mut array) }, 0);
    array
}

/// Four rows of six numbers that count from 0, in a column `x`, as other writers store them. Each has
/// the options that it needs.
pub fn other_writers() -> Vec<(RecordBatch, Options)> {
    use arrow_array::types::{Float64Type, Int64Type};
    let rows = || (0..4).map(|row| (row * 6..row * 6 + 6).collect::<Vec<i32>>());
    let lists = |rows: Vec<Option<Vec<i32>>>| -> ArrayRef {
        let rows = rows.into_iter().map(|row| row.map(|row| row.into_iter().map(Some)));
        Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(rows))
    };
    let record = |fields: Vec<(&str, ArrayRef)>| -> ArrayRef {
        Arc::new(StructArray::try_from(fields).unwrap())
    };
    let each = |value| -> ArrayRef { Arc::new(UInt32Array::from(vec![value; 4])) };
    let data = lists(rows().map(Some).collect());
    let shapes =
        Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>([Some([Some(2), Some(3)]); 4]));
    let tensors = record(vec![("data", data.clone()), ("shape", shapes)]);
    let images = record(vec![
        ("data", data.clone()),
        ("channel", each(3)),
        ("height", each(1)),
        ("width", each(2)),
    ]);
    // The first row is sparse, without its zero, and so is the third.
    let values =
        rows().map(|row| Some(row.into_iter().filter(|&it| it > 0).map(|it| Some(it.into()))));
    let vectors = record(vec![
        ("type", Arc::new(Int8Array::from(vec![0, 1, 0, 1]))),
        ("size", Arc::new(Int32Array::from(vec![Some(6), None, Some(6), None]))),
        ("indices", lists(vec![Some((1..6).collect()), None, Some((0..6).collect()), None])),
        ("values", Arc::new(ListArray::from_iter_primitive::<Float64Type, _, _>(values))),
    ]);
    let blobs = || rows().map(|row| row.iter().flat_map(|it| it.to_ne_bytes()).collect::<Vec<_>>());
    let binary: [ArrayRef; 4] = [
        Arc::new(BinaryArray::from_iter_values(blobs())),
        Arc::new(LargeBinaryArray::from_iter_values(blobs())),
        Arc::new(BinaryViewArray::from_iter_values(blobs())),
        Arc::new(FixedSizeBinaryArray::try_from_iter(blobs()).unwrap()),
    ];
    let typed = [
        (data.clone(), "ray.data.arrow_tensor", "[2, 3]"),
        (tensors.clone(), "ray.data.arrow_variable_shaped_tensor", "2"),
        (tensors, "daft.super_extension", r#"{"datatype": {"Tensor": "Int32"}}"#),
        (images, "daft.super_extension", r#"{"datatype": {"Image": "RGB"}}"#),
        (data, "daft.super_extension", r#"{"datatype": {"Unknown": 1}}"#),
    ];
    let (plain, stored) = (Options::new, Options::new().stored(DType::I32));
    let bare = |array| RecordBatch::try_from_iter([("x", array)]).unwrap();
    let typed = typed.map(|(array, name, json)| {
        (super::batch([(super::extension(&array, name, json), array)]), plain())
    });
    typed
        .into_iter()
        .chain([(bare(vectors), plain())])
        .chain(binary.map(|array| (bare(array), stored.clone())))
        .collect()
}
