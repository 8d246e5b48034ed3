//! Columns past 2^31 elements and 4 GiB. `.ci/deep` runs these one at a time, in a release build.
#![cfg(target_pointer_width = "64")]

mod common;

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, UInt8Array};
use arrow_buffer::NullBuffer;
use arrow_device::loader::{Loader, LoaderOptions};
use arrow_device::{
    ArrowOptions, Column, ColumnKind, CopyPolicy, DType, DeviceArray, Error, Options, Order,
    PadOptions, Ragged, Table, Tensor,
};
use arrow_schema::DataType;
use common::{arrays::through_c, column};

const WIDTH: usize = 1 << 10;
const ROWS: usize = (1 << 22) + 3;
/// Past 2^32, so that neither an `i32` nor a `u32` can count the elements or their bytes.
const LEN: usize = ROWS * WIDTH;

/// A prime period, so that a position which has lost its high bits has another value.
fn value(position: usize) -> u8 {
    (position % 251) as u8
}

fn bytes() -> Tensor {
    let mut values = Vec::from_iter((0..251).map(value)).repeat(LEN / 251 + 1);
    values.truncate(LEN);
    values.into()
}

fn array() -> ArrayRef {
    bytes().into_arrow("x").unwrap().1
}

#[track_caller]
fn check(tensor: &Tensor, expected: impl Fn(usize) -> u8) {
    let values = tensor.as_slice::<u8>().unwrap();
    assert!(values.len() > 1 << 31);
    assert_eq!((0..values.len()).find(|&index| values[index] != expected(index)), None);
}

#[test]
#[ignore = "needs 5 GiB"]
fn large_vecs_come_back_from_every_kind_of_column() {
    let mut values: Vec<u8> = bytes().into_vec().unwrap();
    let pointer = values.as_ptr();
    let kinds = [ColumnKind::FixedShapeTensor, ColumnKind::FixedSizeList, ColumnKind::List];
    for (kind, shape) in
        kinds.into_iter().flat_map(|kind| [(kind, &[LEN][..]), (kind, &[ROWS, 32, 32])])
    {
        let options = ArrowOptions::new().kind(kind).copy(CopyPolicy::Never);
        let (field, array) =
            Tensor::from_vec(values, shape).unwrap().into_arrow_with("x", &options).unwrap();
        let array =
            through_c(DeviceArray::from_arrow(field.clone(), array).unwrap()).to_arrow().unwrap();
        let last = Tensor::from_arrow(&field, array.slice(shape[0] - 1, 1))
            .unwrap()
            .to_vec::<u8>()
            .unwrap();
        assert!(last.iter().copied().eq((LEN - last.len()..LEN).map(value)));
        let export = Tensor::from_arrow(&field, array).unwrap().into_dlpack().unwrap();
        // SAFETY: our own export.
        let tensor = unsafe { Tensor::from_dlpack(export) }.unwrap();
        assert_eq!(tensor.shape(), shape);
        values = tensor.into_vec().unwrap();
        assert_eq!((values.as_ptr(), values.len()), (pointer, LEN));
    }
}

#[test]
#[ignore = "needs 9 GiB"]
fn large_strided_copies() {
    let matrix = bytes().reshape(&[ROWS, WIDTH]).unwrap();
    let transposed = |index| value(index % ROWS * WIDTH + index / ROWS);
    check(&matrix.permute(&[1, 0]).unwrap().contiguous().unwrap(), transposed);
    let reversed = matrix.reshape(&[LEN]).unwrap().slice(0, .., -1).unwrap();
    check(&reversed.contiguous().unwrap(), |index| value(LEN - 1 - index));
}

#[test]
#[ignore = "needs 9 GiB"]
fn large_columns_are_joined_taken_loaded_and_made_matrices() {
    let array = array();
    let cut = (1 << 31) + 5;
    let chunks = [array.slice(cut, LEN - cut), array.slice(0, cut)];
    let rotated = Column::new(column(array.clone()).field().clone(), chunks);
    check(&rotated.to_tensor(&Options::new()).unwrap(), |index| value((index + cut) % LEN));
    let taken = rotated.take(&[LEN - 1, 1 << 31], &Options::new()).unwrap();
    assert_eq!(taken.as_slice::<u8>().unwrap(), [value(cut - 1), value(cut + (1 << 31))]);

    let halves = [("a", array.slice(0, LEN / 2)), ("b", array.slice(LEN / 2, LEN / 2))];
    let table = Table::from(arrow_array::RecordBatch::try_from_iter(halves).unwrap());
    let matrix = table.to_matrix(Order::RowMajor, &Options::new()).unwrap();
    check(&matrix, |index| value(index / 2 + index % 2 * (LEN / 2)));
    let mut loader = Loader::from_table(table, LoaderOptions::new(1 << 30)).unwrap();
    let last = loader.epoch(0).unwrap().nth(2).unwrap().unwrap();
    assert!(
        last["b"].to_vec::<u8>().unwrap().into_iter().eq((LEN / 2 + (1 << 31)..LEN).map(value))
    );
}

#[test]
#[ignore = "needs 9 GiB"]
fn large_rows_are_named_in_errors_and_filled() {
    let mut bits = vec![0xFF_u8; LEN / 8];
    bits[(LEN - 7) / 8] = 0b1111_1101;
    let nulls = NullBuffer::new(arrow_buffer::BooleanBuffer::new(bits.into(), 0, LEN));
    let values = bytes().into_buffer().unwrap().into_arrow().unwrap();
    let column = column(Arc::new(UInt8Array::new(values.into(), Some(nulls))));
    assert_error!(column.to_tensor(&Options::new()), Error::Null { row, .. } if *row == LEN - 7);
    let filled = |index| if index == LEN - 7 { 255 } else { value(index) };
    check(&column.to_tensor(&Options::new().fill(255)).unwrap(), filled);
    drop(column);

    let mut zeros = vec![0_u8; LEN];
    zeros[LEN - 2] = 200;
    let narrowed = Tensor::from(zeros).contiguous_with(&Options::new().dtype(DType::I8));
    assert_error!(narrowed, Error::Cast { row, .. } if *row == LEN - 2);
}

#[test]
#[ignore = "needs 5 GiB"]
fn large_bools_are_packed_and_unpacked() {
    let flags = Vec::from_iter((0..LEN).map(|index| value(index) < 100));
    let (field, bits) = Tensor::from(flags).into_arrow("x").unwrap();
    let flags = Tensor::from_arrow(&field, bits.slice(3, LEN - 3)).unwrap();
    check(&flags.reinterpret(DType::U8).unwrap(), |index| u8::from(value(index + 3) < 100));
}

#[test]
#[ignore = "needs 13 GiB"]
fn large_lists_are_padded_and_unpadded() {
    // Every other row is one item short.
    let start = |row: usize| row * WIDTH - row / 2;
    let offsets = Vec::from_iter((0..=ROWS).map(|row| start(row) as i64));
    let (field, array) = Ragged::new(bytes(), offsets.into()).unwrap().into_arrow("x").unwrap();
    assert!(matches!(array.data_type(), DataType::LargeList(_)));
    let padded = Column::new(field, [array]).pad(&PadOptions::new(), &Options::new().fill(255));
    let (values, mask) = padded.unwrap();
    check(&values, |index| match (index / WIDTH, index % WIDTH) {
        (row, item) if start(row) + item < start(row + 1) => value(start(row) + item),
        _ => 255,
    });
    let lists = Ragged::from_padded(&values, &mask, &Options::new()).unwrap();
    assert_eq!(lists.offsets().as_slice::<i64>().unwrap()[ROWS], start(ROWS) as i64);
    check(lists.values(), value);
}
