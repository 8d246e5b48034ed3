//! Any text as a tensor column's metadata. What is accepted has to read as the specification says.
#![no_main]

use std::sync::Arc;

use arbitrary::{Result, Unstructured};
use arrow_device::arrow_array::{ArrayRef, FixedSizeListArray, Int32Array, ListArray, StructArray};
use arrow_device::arrow_buffer::OffsetBuffer;
use arrow_device::arrow_schema::{DataType, Field};
use arrow_device::{ArrowOptions, Column, Options, Order, PadOptions, Table, Tensor};
use fuzz::{MOST_LISTED, indices, number};
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // An error means only that the input ran out.
    _ = run(&mut Unstructured::new(bytes));
});

/// The input itself, or an object that is nearly right, which bytes alone seldom become.
fn text(input: &mut Unstructured<'_>) -> Result<String> {
    if input.arbitrary()? {
        return Ok(String::from_utf8_lossy(input.bytes(input.len())?).into());
    }
    let (rank, mut entries) = (input.int_in_range(0..=4)?, Vec::new());
    for key in ["shape", "uniform_shape", "permutation", "permutations", "dim_names"] {
        let mut entry = |_| {
            Ok(match input.int_in_range(0..=15)? {
                0 => Value::Null,
                _ if key == "dim_names" => input.arbitrary::<&str>()?.into(),
                _ => number(input, 0..=4)?.into(),
            })
        };
        let list = Value::Array((0..rank).map(&mut entry).collect::<Result<_>>()?);
        entries.extend(input.arbitrary::<bool>()?.then(|| format!("\"{key}\":{list}")));
    }
    Ok(format!("{{{}}}", entries.join(",")))
}

fn sizes(metadata: &Value, key: &str) -> Option<Vec<usize>> {
    metadata[key].as_array()?.iter().map(|size| Some(size.as_u64()? as usize)).collect()
}

fn lists(values: Vec<i32>, size: usize, rows: usize) -> ArrayRef {
    let item = Field::new_list_field(DataType::Int32, true).into();
    let values = Arc::new(Int32Array::from(values));
    Arc::new(
        FixedSizeListArray::try_new_with_length(item, size as i32, values, None, rows).unwrap(),
    )
}

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let (variable, rows) = (input.arbitrary::<bool>()?, input.int_in_range(0..=2)?);
    let spare: Vec<usize> = (0..input.int_in_range(0..=4)?)
        .map(|_| input.int_in_range(0..=3))
        .collect::<Result<_>>()?;
    let json = text(input)?;
    let metadata = serde_json::from_str(json.trim()).unwrap_or(Value::Null);

    // The storage suits the metadata wherever that is small.
    let count = |shape: &[usize]| shape.iter().fold(1, |all, &one| one.saturating_mul(all));
    let stated = sizes(&metadata, "shape").filter(|shape| !variable && count(shape) < MOST_LISTED);
    let shape = stated.unwrap_or(spare);
    let size = count(&shape);
    let values: Vec<i32> = (0..(rows * size) as i32).collect();
    let (name, array) = if variable {
        let data: ArrayRef = Arc::new(ListArray::new(
            Field::new_list_field(DataType::Int32, true).into(),
            OffsetBuffer::from_lengths(vec![size; rows]),
            Arc::new(Int32Array::from(values)),
            None,
        ));
        let extents = shape.repeat(rows).iter().map(|&extent| extent as i32).collect();
        let parts = vec![("data", data), ("shape", lists(extents, shape.len(), rows))];
        ("arrow.variable_shape_tensor", Arc::new(StructArray::try_from(parts).unwrap()) as _)
    } else {
        ("arrow.fixed_shape_tensor", lists(values, size, rows))
    };
    let field = Field::new("x", array.data_type().clone(), true)
        .with_metadata([("ARROW:extension:name", name), ("ARROW:extension:metadata", &json)]);

    let (column, options) = (Column::new(field.clone(), [array.clone()]), Options::new());
    let uniform = metadata["uniform_shape"].as_array().into_iter().flatten();
    if uniform.filter_map(Value::as_u64).all(|extent| extent < 8) {
        _ = (column.pad(&PadOptions::new(), &options), column.validity(&options));
    }
    _ = column.to_ragged(&options).map(|ragged| (ragged.row(0), ragged.into_arrow("x")));
    let Ok(tensor) = column.to_tensor(&options) else { return Ok(()) };
    if rows == 0 || tensor.is_empty() {
        return Ok(());
    }

    // Logical axis `i` is physical axis `permutation[i]`.
    let permutation = sizes(&metadata, "permutation").or(sizes(&metadata, "permutations"));
    let permutation = permutation.unwrap_or_else(|| (0..shape.len()).collect());
    let logical: Vec<usize> =
        [rows].into_iter().chain(permutation.iter().map(|&axis| shape[axis])).collect();
    let value = |index: Vec<usize>| {
        let steps = permutation.iter().zip(&index[1..]);
        (index[0] * size + steps.map(|(&axis, i)| i * count(&shape[axis + 1..])).sum::<usize>())
            as i32
    };
    let expected: Vec<i32> = indices(&logical).into_iter().map(value).collect();
    assert_eq!((tensor.shape(), &tensor.to_vec::<i32>().unwrap()), (&logical[..], &expected));
    if let (Some(names), Some(found)) = (metadata["dim_names"].as_array(), tensor.dim_names()) {
        assert!(permutation.iter().map(|&axis| &names[axis]).eq(&found[1..]));
    }

    let table = Table::from(StructArray::new(vec![field].into(), vec![array], None));
    assert_eq!(
        table.to_matrix(Order::RowMajor, &options).unwrap().to_vec::<i32>().unwrap(),
        expected
    );
    let written = tensor.clone().into_arrow_with("x", &ArrowOptions::new().permuted(true));
    let (field, array) = written.unwrap();
    let again = Tensor::from_arrow(&field, array).unwrap();
    assert_eq!((again.shape(), again.dim_names()), (tensor.shape(), tensor.dim_names()));
    assert_eq!(again.to_vec::<i32>().unwrap(), expected);
    Ok(())
}
