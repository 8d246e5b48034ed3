//! The manual's table of options, and the calls that it names.

use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{ArrayRef, ListArray, RecordBatch};
use arrow_device::{
    Column, DType, Device, DeviceArray, Error, Options, Order, PadOptions, Ragged, Table, Tensor,
};

use super::{arange, column};

/// Each cell, after its call and its option.
pub fn table() -> Vec<(&'static str, &'static str, &'static str)> {
    let lines = include_str!("../../docs/types.md")
        .lines()
        .skip_while(|line| !line.starts_with("| Call |"));
    let cells =
        |line: &'static str| line.trim_matches('|').split('|').map(str::trim).collect::<Vec<_>>();
    let rows: Vec<_> = lines.take_while(|line| line.starts_with('|')).map(cells).collect();
    let name = |cell: &'static str| cell.trim_matches('`');
    let row = |row: &Vec<&'static str>| {
        (1..row.len())
            .map(|index| (name(row[0]), name(rows[0][index]), row[index]))
            .collect::<Vec<_>>()
    };
    rows[2..].iter().flat_map(row).collect()
}

/// Two rows of four, with or without a null.
pub fn lists(with_null: bool) -> ArrayRef {
    let rows = [[Some(1); 4], [Some(2), Some(2), Some(2), (!with_null).then_some(2)]];
    Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(rows.map(Some)))
}

/// Makes the call that the table names, on these two `rows` if it takes a column.
pub fn call(
    name: &str,
    options: &Options,
    rows: &ArrayRef,
    device: Device,
) -> Result<Tensor, Error> {
    let field = column(rows.clone()).field().clone();
    let array = || DeviceArray::from_arrow(field.clone(), rows.clone()).unwrap();
    let column = Column::from_device_arrays(&[array().to_device(device)?])?;
    let batch = DeviceArray::from_record_batch(RecordBatch::try_from_iter([("x", rows.clone())])?)?;
    let table = Table::from_device_arrays(&[batch.to_device(device)?])?;
    match name {
        "Column::to_tensor" => column.to_tensor(options),
        "Column::to_masked" => Ok(column.to_masked(options)?.0),
        "Column::validity" => column.validity(options),
        "Column::take" => column.take(&[1, 0], options),
        "Column::take_at" => column.take_at(&Tensor::from(vec![1, 0]), options),
        "Column::pad" => Ok(column.pad(&PadOptions::new(), options)?.0),
        "Column::to_ragged" => Ok(column.to_ragged(options)?.into_parts().0),
        "DeviceArray::to_tensor" => array().to_device(device)?.to_tensor(options),
        "Table::to_matrix" => table.to_matrix(Order::RowMajor, options),
        "Table::write_matrix" => {
            let mut out = arange(&[2, 4]).to_device(device)?;
            table.write_matrix(&mut out, options).map(|()| out)
        }
        "Ragged::from_padded" => {
            let mask = Tensor::from_vec(vec![true; 4], &[2, 2])?;
            Ok(Ragged::from_padded(&arange(&[2, 2]).to_device(device)?, &mask, options)?
                .into_parts()
                .0)
        }
        "Tensor::contiguous_with" => arange(&[2, 4]).to_device(device)?.contiguous_with(options),
        "Tensor::to_device_with" => arange(&[2, 4]).to_device_with(device, options),
        "DeviceArray::to_device_with" => {
            let moved = array().to_device_with(device, options)?;
            let is_binary = rows.data_type() == &arrow_schema::DataType::Binary;
            let read = Options::new().fill(0);
            moved.to_tensor(&if is_binary { read.stored(DType::U8) } else { read })
        }
        _ => panic!("the table has a call that is not tested: {name}"),
    }
}
