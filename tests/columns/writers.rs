//! Other writers' tensors, raw bytes and nested fields. `tests/python/test_writers.py` has every
//! layout of each, against NumPy.

use std::fs::File;
use std::sync::Arc;

use arrow_array::{ArrayRef, BinaryArray, RecordBatch, StructArray};
use arrow_device::loader::{Loader, LoaderOptions, Output};
use arrow_device::{Column, DType, Error, Options, Order, PadOptions, Table};
use arrow_schema::Field;

use crate::common::arrays::other_writers;
use crate::common::{
    arange, column, floats, read_parquet, test_data, through_ipc, through_parquet,
};
use crate::{assert_error, ints};

#[test]
fn each_writers_column_gives_its_values_to_each_call() {
    for (made, options) in other_writers() {
        for batch in [through_ipc(&made), through_parquet(&made), made] {
            let batches = [batch.slice(1, 1), batch.slice(2, 2)];
            let (column, expected) =
                (Column::from_batches(&batches, "x").unwrap(), arange(&[4, 6]));
            let expected = &floats(&expected)[6..];
            assert_eq!(floats(&column.to_tensor(&options).unwrap()), expected);
            assert_eq!(floats(&column.take(&[2], &options).unwrap()), expected[12..]);
            assert_eq!(floats(&column.pad(&PadOptions::new(), &options).unwrap().0), expected);
            assert_eq!(floats(column.to_ragged(&options).unwrap().values()), expected);
        }
    }
}

#[test]
fn bytes_need_their_type_and_have_to_divide() {
    let blobs = column(Arc::new(BinaryArray::from_vec(vec![&[1, 0, 2, 0], &[3, 0, 4]])));
    assert_error!(blobs.to_tensor(&Options::new()), Error::UnsupportedType { .. });
    let options = Options::new().stored(DType::I16);
    let error = blobs.to_ragged(&options).unwrap_err().to_string();
    assert!(error.contains("\"x\"") && error.contains("row 1"), "{error}");
    assert_eq!(blobs.take(&[0], &options).unwrap().as_slice::<i16>().unwrap(), [1, 2]);
}

#[test]
fn a_structs_nulls_are_its_fields_too() {
    let nest = |fields: Vec<(&str, ArrayRef)>, nulls: Option<Vec<bool>>| -> ArrayRef {
        let (fields, arrays, _) = StructArray::try_from(fields).unwrap().into_parts();
        Arc::new(StructArray::new(fields, arrays, nulls.map(Into::into)))
    };
    let deep = nest(vec![("y", ints(10..14))], None);
    let at = nest(vec![("x", ints(0..4)), ("deep", deep)], Some(vec![true, true, false, true]));
    let batch = RecordBatch::try_from_iter([("at", at)]).unwrap().slice(1, 3);
    let (table, options) = (Table::from(batch.clone()), Options::new().fill(-1));
    let matrix = |table: &Table| floats(&table.to_matrix(Order::RowMajor, &options).unwrap());
    assert_eq!(matrix(&table), [1.0, 11.0, -1.0, -1.0, 3.0, 13.0]);
    assert_eq!(matrix(&table.select(["at.deep.y"]).unwrap()), [11.0, -1.0, 13.0]);
    assert_eq!(
        matrix(&table.select(["at.deep"]).unwrap().select(["at.deep.y"]).unwrap()),
        [11.0, -1.0, 13.0]
    );
    let column = Column::from_batches(&[batch], "at.deep.y").unwrap();
    assert_eq!(floats(&column.to_tensor(&options).unwrap()), [11.0, -1.0, 13.0]);
    let outputs = LoaderOptions::new(3).output(Output::column("at.x").fill(-1));
    let batch = Loader::from_table(table, outputs).unwrap().epoch(0).unwrap().next().unwrap();
    assert_eq!(floats(&batch.unwrap()["at.x"]), [1.0, -1.0, 3.0]);
}

#[test]
fn an_encoded_field_takes_its_structs_nulls() {
    let ends = arrow_array::Int32Array::from(vec![2, 3]);
    let runs: ArrayRef = Arc::new(arrow_array::RunArray::try_new(&ends, &ints(5..7)).unwrap());
    let field = Field::new("x", runs.data_type().clone(), true);
    let at = StructArray::new(
        [Arc::new(field)].into(),
        vec![runs],
        Some(vec![true, false, true].into()),
    );
    let batch = RecordBatch::try_from_iter([("at", Arc::new(at) as ArrayRef)]).unwrap();
    let column = Column::from_batches(&[batch], "at.x").unwrap();
    assert_eq!(floats(&column.to_tensor(&Options::new().fill(-1)).unwrap()), [5.0, -1.0, 6.0]);
}

#[test]
#[ignore = "needs ARROW_DEVICE_TEST_DATA"]
fn the_real_writers_files() {
    let read = |file: &str| {
        read_parquet(File::open(test_data(&format!("writers/{file}.parquet"))).unwrap(), 3)
    };
    let tensor = |batches: &[RecordBatch], name: &str| {
        Column::from_batches(batches, name).unwrap().to_tensor(&Options::new()).unwrap()
    };
    for batches in
        ["ray_v2", "daft_tensor", "daft_default", "daft_image", "daft_anyimage"].map(read)
    {
        for field in batches[0].schema_ref().fields() {
            let images = tensor(&batches, field.name());
            assert_eq!(
                (images.shape(), floats(&images)),
                (&[4, 2, 5, 3][..], floats(&arange(&[120])))
            );
        }
    }
    assert_eq!(tensor(&read("ray_variable"), "same").shape(), [4, 2, 5, 3]);
    assert_eq!(floats(&tensor(&read("spark_dense"), "features")), floats(&arange(&[25]))[1..]);
    let sevens = (0..24).map(|at| if [5, 8, 18].contains(&at) { 7.0 } else { 0.0 });
    assert_eq!(floats(&tensor(&read("spark_sparse"), "features")), sevens.collect::<Vec<_>>());
    assert_eq!(tensor(&[read("hf")[0].slice(1, 1)], "boxes").shape(), [1, 0, 4]);
}
