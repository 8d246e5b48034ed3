//! Which of Arrow's results give their `Vec`s without a copy.

use std::sync::Arc;

use arrow_array::types::Float32Type;
use arrow_array::*;
use arrow_device::Tensor;
use arrow_device::half::bf16;
use arrow_device::vecs::{self, Bits, Dictionary, List, Nullable, Vecs};
use arrow_schema::{DataType, Schema};
use arrow_select::{concat::concat, filter::filter, interleave::interleave, take::take};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

const ROWS: usize = 100;

fn batch_of(array: &ArrayRef) -> RecordBatch {
    let schema = Schema::new(vec![crate::field(array.data_type().clone())]);
    RecordBatch::try_new(schema.into(), vec![array.clone()]).unwrap()
}

fn after_parquet(array: &ArrayRef) -> ArrayRef {
    let (batch, mut file) = (batch_of(array), Vec::new());
    let mut writer = ArrowWriter::try_new(&mut file, batch.schema(), None).unwrap();
    writer.write(&batch).and_then(|()| writer.close()).unwrap();
    let mut reader = ParquetRecordBatchReader::try_new(bytes::Bytes::from(file), ROWS).unwrap();
    reader.next().unwrap().unwrap().column(0).clone()
}

fn after_ipc(array: &ArrayRef) -> ArrayRef {
    let (batch, mut file) = (batch_of(array), Vec::new());
    let mut writer = arrow_ipc::writer::StreamWriter::try_new(&mut file, &batch.schema()).unwrap();
    writer.write(&batch).and_then(|()| writer.finish()).unwrap();
    let mut reader = arrow_ipc::reader::StreamReader::try_new(&file[..], None).unwrap();
    reader.next().unwrap().unwrap().column(0).clone()
}

const OPERATIONS: [fn(&ArrayRef) -> ArrayRef; 6] = [
    after_parquet,
    after_ipc,
    |it| concat(&[it, it]).unwrap(),
    |it| interleave(&[it, it], &[(1, 9), (0, 3), (1, 0)]).unwrap(),
    |it| take(it, &UInt32Array::from(vec![9, 3, 0]), None).unwrap(),
    |it| filter(it, &BooleanArray::from_iter((0..ROWS).map(|row| Some(row % 3 == 0)))).unwrap(),
];

/// Whether the result gives its `Vec`s without a copy. With one, it always has to give the right rows.
fn verdict<V: Vecs>(make: impl Fn() -> ArrayRef) -> &'static str {
    let (expected, copied) = (make(), vecs::from_array_or_copy::<V>(make()).unwrap());
    assert_eq!(
        &vecs::into_array(copied, &crate::field(expected.data_type().clone())).unwrap(),
        &expected
    );
    if vecs::from_array::<V>(make()).is_ok() { "yes" } else { "no" }
}

fn row<V: Vecs>(name: &str, array: impl Array + 'static) -> String {
    let array: ArrayRef = Arc::new(array);
    format!("| {name} | {} |", OPERATIONS.map(|run| verdict::<V>(|| run(&array))).join(" | "))
}

#[test]
fn the_manuals_table_is_true() {
    let some = |row: usize| row % 10 != 9;
    let numbers = |nulls: bool| {
        Float32Array::from_iter((0..ROWS).map(|row| (!nulls || some(row)).then_some(1.0)))
    };
    let rows =
        |nulls: bool| (0..ROWS).map(move |row| (!nulls || some(row)).then_some([Some(1.0); 4]));
    let fixed =
        |nulls| FixedSizeListArray::from_iter_primitive::<Float32Type, _, _>(rows(nulls), 4);
    let words = || (0..ROWS).map(|row| ["cat", "dog"][row % 2]);
    let table = [
        row::<Vec<f32>>("numbers", numbers(false)),
        row::<Nullable<Vec<f32>>>("numbers with nulls", numbers(true)),
        row::<Bits>("booleans", BooleanArray::from(vec![true; ROWS])),
        row::<Vec<bf16>>(
            "bfloat16",
            Tensor::from(vec![bf16::ONE; ROWS]).into_arrow("x").unwrap().1,
        ),
        row::<List<String>>("strings", StringArray::from_iter_values(words())),
        row::<List<Vec<f32>>>(
            "lists",
            ListArray::from_iter_primitive::<Float32Type, _, _>(rows(false)),
        ),
        row::<Vec<f32>>("tensors", fixed(false)),
        row::<Nullable<Vec<f32>>>("tensors with null rows", fixed(true)),
        row::<Dictionary<i32, List<String>>>(
            "dictionaries",
            Int32DictionaryArray::from_iter(words()),
        ),
    ];
    let floats: ArrayRef = Arc::new(numbers(false));
    let integers = || arrow_cast::cast(&floats, &DataType::Int32).unwrap();
    let others = [
        verdict::<Vec<i32>>(integers),
        verdict::<Vec<f32>>(|| arrow_arith::numeric::mul(&floats, &floats).unwrap()),
        verdict::<Vec<i32>>(|| arrow_arith::numeric::mul(&integers(), &integers()).unwrap()),
    ];
    // Arrow changes how it allocates from one version to the next, and the manual speaks of 60.
    let manual = include_str!("../../docs/neighbours.md");
    if parquet::file::properties::DEFAULT_CREATED_BY.contains(" 60.") {
        assert!(manual.contains(&table.join("\n")), "the table has to be:\n{}", table.join("\n"));
        assert_eq!(others, ["yes", "yes", "no"]);
    }
}
