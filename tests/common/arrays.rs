//! Arrays of every type, and C's view of the device interface.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::Arc;

use arrow_array::builder::{Int32Builder, MapBuilder, StringBuilder};
use arrow_array::ffi::FFI_ArrowArray;
use arrow_array::types::{Int8Type, Int16Type, Int32Type};
use arrow_array::*;
use arrow_buffer::NullBuffer;
use arrow_device::DeviceArray;
use arrow_device::ffi::{ArrowDeviceArray, ArrowDeviceArrayStream};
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
    let schema = batch.schema().as_ref().clone().with_metadata([("made by", "a test")]);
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
