//! Any text as the metadata of Ray, Daft or `datasets`, over any of their storages, and any entries in
//! Spark's vectors. What is accepted has the stored values in order, and the declared shape.
#![no_main]

use std::sync::Arc;

use arbitrary::{Result, Unstructured};
use arrow_device::arrow_array::{
    ArrayRef, ArrowPrimitiveType, FixedSizeListArray, Int8Array, Int32Array, LargeListArray,
    ListArray, PrimitiveArray, StructArray, UInt16Array, UInt32Array,
    types::{Float64Type, Int32Type, Int64Type},
};
use arrow_device::arrow_buffer::OffsetBuffer;
use arrow_device::arrow_schema::Field;
use arrow_device::{Column, DType, Options, Order, PadOptions, RowType, Table};
use fuzz::number;
use serde_json::{Value, json};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Unstructured::new(bytes);
    // An error means only that the input ran out.
    _ = if input.ratio(1, 5) == Ok(true) { vectors(input) } else { tensors(input) };
});

fn item(values: &ArrayRef) -> Arc<Field> {
    Field::new_list_field(values.data_type().clone(), true).into()
}

/// Lists of `len` items, of any kind.
fn lists(
    input: &mut Unstructured<'_>,
    values: ArrayRef,
    len: usize,
    count: usize,
) -> Result<ArrayRef> {
    let (item, lengths) = (item(&values), vec![len; count]);
    Ok(match input.int_in_range(0..=2)? {
        0 => Arc::new(ListArray::new(item, OffsetBuffer::from_lengths(lengths), values, None)),
        1 => Arc::new(LargeListArray::new(item, OffsetBuffer::from_lengths(lengths), values, None)),
        _ => Arc::new(
            FixedSizeListArray::try_new_with_length(item, len as i32, values, None, count).unwrap(),
        ),
    })
}

fn ragged<T: ArrowPrimitiveType>(rows: impl Iterator<Item = Vec<T::Native>> + Clone) -> ArrayRef {
    let values: ArrayRef = Arc::new(PrimitiveArray::<T>::from_iter_values(rows.clone().flatten()));
    let offsets = OffsetBuffer::from_lengths(rows.map(|row| row.len()));
    Arc::new(ListArray::new(item(&values), offsets, values, None))
}

/// Mostly the true number.
fn nearly(input: &mut Unstructured<'_>, truth: usize) -> Result<i64> {
    if input.arbitrary::<u8>()? < 224 { Ok(truth as i64) } else { number(input, 0..=4) }
}

fn tensors(input: &mut Unstructured<'_>) -> Result<()> {
    let (rows, rank) = (input.int_in_range(0..=2)?, input.int_in_range(0..=3)?);
    let shape: Vec<usize> = (0..rank).map(|_| input.int_in_range(0..=4)).collect::<Result<_>>()?;
    let claimed: Vec<i64> = shape.iter().map(|&it| nearly(input, it)).collect::<Result<_>>()?;
    let (size, axis) = (shape.iter().product(), |axis: usize| *claimed.get(axis).unwrap_or(&1));
    let stored: Vec<i32> = (0..(rows * size) as i32).collect();

    let mode = *input.choose(&["L", "LA", "RGB", "RGBA16", "X"])?;
    let dtype = *input.choose(&["Int32", "int32", "Float32", "Boolean", ""])?;
    let daft = |kind: Value| ("daft.super_extension", json!({ "datatype": kind }));
    let kind = input.int_in_range(0..=7)?;
    let (name, metadata) = match kind {
        0 => ("ray.data.arrow_tensor_v2", json!(claimed)),
        1 => daft(json!({ "FixedShapeTensor": [dtype, claimed] })),
        2 => ("datasets.features.features.Array2DExtensionType", json!([claimed, dtype])),
        3 => ("ray.data.arrow_variable_shaped_tensor", json!(nearly(input, rank)?)),
        4 => daft(json!({ "Tensor": dtype })),
        5 => daft(json!({ "Embedding": [dtype, axis(0)] })),
        6 => daft(json!({ "FixedShapeImage": [mode, axis(0), axis(1)] })),
        _ => daft(json!({ "Image": mode })),
    };

    let mut array: ArrayRef = Arc::new(Int32Array::from(stored.clone()));
    let storage = input.int_in_range(0..=3)?;
    if storage == 0 {
        for axis in (0..rank).rev() {
            array =
                lists(input, array, shape[axis], rows * shape[..axis].iter().product::<usize>())?;
        }
    } else {
        array = lists(input, array, size, rows)?;
    }
    let each = |axis: i64| Arc::new(UInt32Array::from(vec![axis as u32; rows])) as ArrayRef;
    let parts = match storage {
        2 => vec![("shape", ragged::<Int64Type>(vec![claimed.clone(); rows].into_iter()))],
        3 => vec![
            ("channel", Arc::new(UInt16Array::from(vec![axis(2) as u16; rows])) as _),
            ("height", each(axis(0))),
            ("width", each(axis(1))),
        ],
        _ => Vec::new(),
    };
    if !parts.is_empty() {
        array = Arc::new(StructArray::try_from([vec![("data", array)], parts].concat()).unwrap());
    }

    let is_noise = input.arbitrary()?;
    let json = match is_noise {
        true => String::from_utf8_lossy(input.bytes(input.len())?).into(),
        false => metadata.to_string(),
    };
    let field = Field::new("x", array.data_type().clone(), true)
        .with_metadata([("ARROW:extension:name", name), ("ARROW:extension:metadata", &json)]);
    let (column, options) = (Column::new(field.clone(), [array.clone()]), Options::new());
    _ = (RowType::of(&field), column.validity(&options));
    if let Ok(ragged) = column.to_ragged(&options) {
        assert_eq!(ragged.values().to_vec::<i32>().unwrap(), stored);
        (0..rows).for_each(|row| assert_eq!(ragged.row(row).unwrap().len(), size));
    }
    let Ok(tensor) = column.to_tensor(&options) else { return Ok(()) };
    assert_eq!((tensor.shape()[0], &tensor.to_vec::<i32>().unwrap()), (rows, &stored));
    if !is_noise && !stored.is_empty() && (kind <= 2 || (kind <= 4 && storage == 2)) {
        // Elements that are themselves lists add their axes.
        let found = Vec::from_iter(tensor.shape()[1..].iter().map(|&it| it as i64));
        let has_lists = storage == 0 && kind != 2;
        assert!(
            found == claimed || (has_lists && found.starts_with(&claimed)),
            "{field:?}: {found:?}"
        );
    }

    let table = Table::from(StructArray::new(vec![field.clone()].into(), vec![array], None));
    let others = [
        table.to_matrix(Order::RowMajor, &options),
        column.take(&Vec::from_iter(0..rows), &options),
        column.pad(&PadOptions::new(), &options).map(|(values, _)| values),
    ];
    for other in others.into_iter().flatten() {
        assert_eq!(other.to_vec::<i32>().unwrap(), stored, "{field:?}");
    }
    Ok(())
}

fn vectors(input: &mut Unstructured<'_>) -> Result<()> {
    let (width, mut rows) = (input.int_in_range(0..=5)?, Vec::new());
    for _ in 0..input.int_in_range(1..=3)? {
        let (is_dense, size) = (input.arbitrary::<bool>()?, nearly(input, width)?.min(99) as i32);
        let count = if is_dense { width } else { input.int_in_range(0..=3)? };
        let indices: Vec<i32> =
            (0..count).map(|_| Ok(number(input, 0..=5)? as i32)).collect::<Result<_>>()?;
        let values = Vec::from_iter((1..=nearly(input, count)?.clamp(0, 9)).map(|it| it as f64));
        rows.push((is_dense, size.min(99), indices, values));
    }
    let parts: Vec<(_, ArrayRef)> = vec![
        ("type", Arc::new(Int8Array::from_iter_values(rows.iter().map(|row| row.0.into())))),
        ("size", Arc::new(Int32Array::from_iter_values(rows.iter().map(|row| row.1)))),
        ("indices", ragged::<Int32Type>(rows.iter().map(|row| row.2.clone()))),
        ("values", ragged::<Float64Type>(rows.iter().map(|row| row.3.clone()))),
    ];
    let array: ArrayRef = Arc::new(StructArray::try_from(parts).unwrap());
    let column = Column::new(Field::new("x", array.data_type().clone(), true), [array]);
    let Ok(tensor) = column.to_tensor(&Options::new().dtype(DType::F64)) else { return Ok(()) };

    for (row, (is_dense, size, indices, values)) in rows.into_iter().enumerate() {
        let mut expected = values.clone();
        if !is_dense {
            assert_eq!(indices.len(), values.len());
            expected = vec![0.0; size as usize];
            for (index, value) in indices.into_iter().zip(values) {
                assert_eq!(std::mem::replace(&mut expected[index as usize], value), 0.0);
            }
        }
        assert_eq!(tensor.select(0, row).unwrap().to_vec::<f64>().unwrap(), expected);
    }
    Ok(())
}
