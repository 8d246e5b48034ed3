//! C device arrays of any type, sliced at every level. A valid one has to keep its values on every
//! path, one with a fault that an import can see has to be refused, and either is released once.
#![no_main]

mod producer;

use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arbitrary::{Result, Unstructured};
use arrow_device::arrow_array::cast::AsArray;
use arrow_device::arrow_array::ffi::FFI_ArrowSchema;
use arrow_device::arrow_array::types::{Int8Type, Int32Type, Int64Type};
use arrow_device::arrow_array::{Array, ArrayRef, StructArray};
use arrow_device::arrow_schema::{DataType, Field};
use arrow_device::ffi::ArrowDeviceArray;
use arrow_device::{
    Column, CopyPolicy, DType, Device, DeviceArray, Options, Order, PadOptions, Table, Tensor,
};
use producer::{CArray, Producer, Value, any_type};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // An error means only that the input ran out.
    _ = run(&mut Unstructured::new(bytes));
});

static RELEASED: AtomicUsize = AtomicUsize::new(0);

extern "C" fn release(_: *mut CArray) {
    RELEASED.fetch_add(1, Relaxed);
}

#[repr(C)]
struct CDeviceArray {
    array: CArray,
    device_id: i64,
    device_type: i32,
    rest: [i64; 4],
}

/// Breaks a rule that an import checks.
fn spoil(input: &mut Unstructured<'_>, array: &mut CArray) -> Result<bool> {
    let negative = -1 - input.int_in_range(0..=i64::MAX)?;
    match input.int_in_range(0..=7)? {
        0 => array.length = negative,
        1 => array.offset = negative,
        2 => array.n_buffers = negative,
        3 => array.n_children += input.int_in_range(1..=1 << 40)?,
        4 => (array.length, array.offset) = (i64::MAX, i64::MAX),
        5 if array.n_buffers > 0 => array.buffers = null_mut(),
        6 if array.n_children > 0 => array.children = null_mut(),
        7 if !array.dictionary.is_null() => array.dictionary = null_mut(),
        _ => return Ok(false),
    }
    Ok(true)
}

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let (data_type, len) = (any_type(input, 0)?, input.int_in_range(0..=9)?);
    let (start, elsewhere) = (input.int_in_range(0..=len)?, input.ratio(1, 8)?);
    let rows = start..input.int_in_range(start..=len)?;
    let mut producer = Producer { input, kept: Vec::new(), arrays: Vec::new() };
    let (root, values) = producer.array(&data_type, len)?;
    let victim = *producer.input.choose(&producer.arrays)?;
    // SAFETY: the producer keeps its arrays, and nothing else uses them yet.
    let spoiled =
        producer.input.arbitrary::<u8>()? > 230 && spoil(producer.input, unsafe { &mut *victim })?;

    // Schemas are remembered from call to call, so earlier inputs must not show in this one's field.
    let name = *producer.input.choose(&["x", "", "xy"])?;
    let mut field = Field::new(name, data_type, true);
    if producer.input.arbitrary()? {
        field = field.with_metadata([(name, *producer.input.choose(&["", "y"])?)]);
    }
    let schema = FFI_ArrowSchema::try_from(&field).unwrap();
    RELEASED.store(0, Relaxed);
    // SAFETY: the structure is the specification's, and valid but for what an import checks.
    let imported = unsafe {
        let array = CArray { release: Some(release), ..root.read() };
        let device_type = if elsewhere { 10 } else { 1 };
        let mut array = CDeviceArray { array, device_id: 0, device_type, rest: [0; 4] };
        DeviceArray::from_ffi(ArrowDeviceArray::from_raw((&raw mut array).cast()), &schema)
    };
    assert_eq!(imported.is_err(), spoiled, "{imported:?}");
    if let Ok(array) = &imported {
        assert_eq!(**array.field(), Field::try_from(&schema).unwrap());
        for (array, values) in
            [(array.clone(), &values[..]), (array.slice(rows.clone()).unwrap(), &values[rows])]
        {
            if elsewhere { pass_through(array, values) } else { check(array, values) }
        }
    }
    drop(imported);
    assert_eq!(RELEASED.load(Relaxed), 1);
    Ok(())
}

/// Memory that is labelled as another device's leaves as it came.
fn pass_through(array: DeviceArray, values: &[Value]) {
    assert!(array.to_arrow().is_err());
    _ = array.to_tensor(&Options::new());
    let (mut exported, schema) = array.into_ffi().unwrap();
    // SAFETY: our own export, whose memory was the host's all along.
    let array = unsafe {
        (*(&raw mut exported).cast::<CDeviceArray>()).device_type = 1;
        DeviceArray::from_ffi(exported, &schema).unwrap()
    };
    check(array, values);
}

fn check(array: DeviceArray, values: &[Value]) {
    let copy = array.to_device_with(Device::Cpu, &Options::new().copy(CopyPolicy::Always)).unwrap();
    for array in [array, copy] {
        let (exported, schema) = array.clone().into_ffi().unwrap();
        // SAFETY: our own export.
        let again = unsafe { DeviceArray::from_ffi(exported, &schema) }.unwrap();
        for array in [&array, &again] {
            let arrow = array.to_arrow().unwrap();
            arrow.to_data().validate_full().unwrap();
            assert_eq!(read(&arrow), values);
        }
        check_tensors(&array, values);
        check_columns(&array, values);
    }
}

/// An imported record batch is read where it lies, without Arrow's arrays.
fn check_columns(batch: &DeviceArray, rows: &[Value]) {
    let DataType::Struct(fields) = batch.field().data_type() else { return };
    let options = Options::new().dtype(DType::I64).fill(-1);
    let table = Table::from_device_arrays(std::slice::from_ref(batch));
    if let Ok(matrix) = table.and_then(|table| table.to_matrix(Order::RowMajor, &options)) {
        assert_eq!(known(&matrix), numbers(rows), "{batch:?}");
    }
    for (index, field) in fields.iter().enumerate() {
        let Ok(column) = batch.column(field.name()) else { continue };
        let cell = |row: &Value| match row {
            Value::List(cells) => cells[index].clone(),
            _ => unreachable!("a struct with null rows has no columns"),
        };
        check_tensors(&column, &rows.iter().map(cell).collect::<Vec<_>>());
    }
}

fn numbers(values: &[Value]) -> Vec<i64> {
    let of = |value: &Value| match value {
        Value::Number(number) => vec![*number],
        Value::List(items) => numbers(items),
        _ => Vec::new(),
    };
    values.iter().flat_map(of).collect()
}

/// The elements that are not a fill.
fn known(tensor: &Tensor) -> Vec<i64> {
    let values = tensor.contiguous_with(&Options::new().dtype(DType::I64)).unwrap();
    values.to_vec().unwrap().into_iter().filter(|&number| number >= 0).collect()
}

/// Nulls may stand for any number of elements, so only the others are compared.
fn check_tensors(array: &DeviceArray, values: &[Value]) {
    let options = Options::new().dtype(DType::I64).fill(-1);
    let (whole, cut) = (array.to_arrow().unwrap(), array.len() / 3);
    let chunks = [whole.slice(0, cut), whole.slice(cut, array.len() - cut)];
    let column = Column::new(array.field().clone(), chunks);
    let table =
        Table::from(StructArray::new(vec![array.field().clone()].into(), vec![whole], None));
    let tensors = [
        array.to_tensor(&options),
        array.to_tensor(&Options::new().copy(CopyPolicy::Never)),
        Column::from_device_arrays(&[array.slice(..cut).unwrap(), array.slice(cut..).unwrap()])
            .and_then(|column| column.to_tensor(&options)),
        column.to_tensor(&options),
        table.to_matrix(Order::RowMajor, &options),
        table.to_matrix(Order::ColumnMajor, &options),
        column.take(&Vec::from_iter(0..array.len()), &options),
        column.to_ragged(&options).map(|ragged| ragged.into_parts().0),
        column.pad(&PadOptions::new(), &options).map(|(values, _)| values),
    ];
    for (way, tensor) in tensors.into_iter().enumerate() {
        let Ok(tensor) = tensor else { continue };
        assert_eq!(known(&tensor), numbers(values), "way {way} of {array:?}");
    }
}

fn read(array: &ArrayRef) -> Vec<Value> {
    use DataType::*;
    let list = |items: ArrayRef| Value::List(read(&items));
    let one = |values: &ArrayRef, slot| read(&values.slice(slot, 1)).remove(0);
    let value = |row| match array.data_type() {
        _ if array.is_null(row) => Value::Null,
        Boolean => Value::Number(array.as_boolean().value(row).into()),
        Int8 => Value::Number(array.as_primitive::<Int8Type>().value(row).into()),
        Int32 => Value::Number(array.as_primitive::<Int32Type>().value(row).into()),
        Int64 => Value::Number(array.as_primitive::<Int64Type>().value(row)),
        Binary => Value::Bytes(array.as_binary::<i32>().value(row).into()),
        LargeBinary => Value::Bytes(array.as_binary::<i64>().value(row).into()),
        BinaryView => Value::Bytes(array.as_binary_view().value(row).into()),
        FixedSizeBinary(_) => Value::Bytes(array.as_fixed_size_binary().value(row).into()),
        List(_) => list(array.as_list::<i32>().value(row)),
        LargeList(_) => list(array.as_list::<i64>().value(row)),
        ListView(_) => list(array.as_list_view::<i32>().value(row)),
        FixedSizeList(..) => list(array.as_fixed_size_list().value(row)),
        Struct(_) => {
            Value::List(array.as_struct().columns().iter().map(|it| one(it, row)).collect())
        }
        Union(..) => one(&array.as_union().value(row), 0),
        Dictionary(..) => {
            let dictionary = array.as_dictionary::<Int8Type>();
            one(dictionary.values(), dictionary.keys().value(row) as usize)
        }
        RunEndEncoded(..) => {
            let runs = array.as_run::<Int32Type>();
            one(runs.values(), runs.get_physical_index(row))
        }
        _ => Value::Null,
    };
    (0..array.len()).map(value).collect()
}
