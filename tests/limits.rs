//! Each stated limit from both sides, and small inputs that describe countless elements.
//!
//! `.ci/deep` also runs these under a cap on memory and time.

mod common;

use std::sync::Arc;

use arrow_array::types::Int64Type;
use arrow_array::{
    Array, ArrayRef, FixedSizeListArray, Int32Array, Int64Array, NullArray, RecordBatch,
    RecordBatchIterator, RunArray, new_empty_array, new_null_array,
};
use arrow_device::loader::{Loader, LoaderOptions};
use arrow_device::{
    Column, DType, Device, DeviceArray, Error, Layout, Options, Order, PadOptions, Ragged, Table,
    Tensor,
};
use arrow_schema::{DataType, Field};
use common::{arange, column, extension, fixed_list};

const COUNTLESS: usize = 1 << 60;

fn one() -> ArrayRef {
    Arc::new(Int32Array::from(vec![7]))
}

fn nested(depth: usize) -> ArrayRef {
    (0..depth).fold(one(), |values, _| fixed_list(values, 1))
}

#[test]
fn the_rank() {
    let (field, array) = arange(&[1; 64]).into_arrow("x").unwrap();
    let export = Tensor::from_arrow(&field, array).unwrap().into_dlpack().unwrap();
    assert_eq!(export.validate().unwrap().shape(), [1; 64]);
    assert_eq!(column(nested(63)).to_tensor(&Options::new()).unwrap().rank(), 64);

    assert_error!(column(nested(64)).to_tensor(&Options::new()), Error::Limit { limit: 64, .. });
    for rank in [65, 100_000] {
        let shape = vec![1; rank];
        let field =
            extension(&nested(1), "arrow.fixed_shape_tensor", &format!(r#"{{"shape":{shape:?}}}"#));
        assert_error!(Tensor::from_arrow(&field, nested(1)), Error::Limit { limit: 64, .. });
        assert_error!(arange(&[1]).reshape(&shape), Error::Limit { limit: 64, .. });
        assert_error!(arange(&[1]).broadcast(&shape), Error::Limit { limit: 64, .. });
        assert_error!(
            Tensor::zeros(&shape, DType::U8, Device::Cpu),
            Error::Limit { limit: 64, .. }
        );
    }
}

#[test]
fn the_nesting() {
    let on_device = |array: ArrayRef| {
        DeviceArray::from_arrow(Field::new("x", array.data_type().clone(), true), array)
    };
    let deepest = common::arrays::through_c(on_device(nested(64)).unwrap());
    assert_eq!(&deepest.to_arrow().unwrap(), &nested(64));
    for depth in [65, 500] {
        assert_error!(on_device(nested(depth)), Error::Limit { limit: 64, .. });
        let dictionaries = (0..depth).fold(DataType::Int8, |values, _| {
            DataType::Dictionary(DataType::Int8.into(), values.into())
        });
        let column = Column::new(Field::new("x", dictionaries, true), []);
        assert_error!(column.to_tensor(&Options::new()), Error::Limit { what, .. } if what.contains("nesting"));
    }
}

#[test]
fn the_size_of_metadata() {
    let read = |json: &str| {
        Tensor::from_arrow(&extension(&nested(1), "arrow.fixed_shape_tensor", json), nested(1))
    };
    let of_size = |len: usize| r#"{"shape":[1]}"#.to_owned() + &" ".repeat(len - 13);
    assert_eq!(read(&of_size(1 << 20)).unwrap().shape(), [1, 1]);
    assert_error!(read(&of_size((1 << 20) + 1)), Error::Limit { limit: 1_048_576, .. });
    assert_error!(read(&format!(r#"{{"shape":{}"#, "[".repeat(500_000))), Error::Metadata { .. });
    let named = arange(&[1, 1]).with_dim_names(["", &"x".repeat(1 << 20)]).unwrap();
    assert_error!(named.into_arrow("x"), Error::Limit { limit: 1_048_576, .. });
}

#[test]
fn the_size_of_a_row() {
    let (field, array) = arange(&[0, (1 << 31) - 1]).into_arrow("x").unwrap();
    assert_eq!(Tensor::from_arrow(&field, array).unwrap().shape(), [0, (1 << 31) - 1]);
    assert_error!(
        arange(&[0, 1 << 16, 1 << 15]).into_arrow("x"),
        Error::Limit { limit: 2_147_483_647, .. }
    );
}

#[test]
fn the_size_in_bytes() {
    let zeros = |len, dtype| Tensor::zeros(&[len], dtype, Device::Cpu);
    assert_error!(zeros(isize::MAX as usize, DType::U8), Error::OutOfMemory { .. });
    assert_error!(zeros(isize::MAX as usize + 1, DType::U8), Error::Overflow);
    assert_error!(zeros(COUNTLESS, DType::I64), Error::Overflow);
    let rows = RecordBatch::try_from_iter([("x", Arc::new(NullArray::new(usize::MAX)) as _)]);
    assert_error!(
        Table::from(rows.unwrap()).to_matrix(Order::RowMajor, &Options::new()),
        Error::Overflow
    );
}

/// NumPy draws the line at the same shape.
#[test]
fn the_size_in_bytes_of_the_axes_after_an_empty_one() {
    let read = |extent| {
        let empty = Tensor::zeros(&[1, 0, extent], DType::I64, Device::Cpu).unwrap();
        let (field, array) = empty.into_arrow("x").unwrap();
        Tensor::from_arrow(&field, array).map_err(Error::from)
    };
    assert_eq!(read(COUNTLESS - 1).unwrap().shape(), [1, 0, COUNTLESS - 1]);
    assert_error!(read(COUNTLESS), Error::Overflow);
}

#[test]
fn the_prefetch() {
    let batch = common::batch([arange(&[1]).into_arrow("x").unwrap()]);
    let loader =
        |depth| Loader::from_table(batch.clone().into(), LoaderOptions::new(1).prefetch(depth));
    assert_eq!(loader(1024).unwrap().epoch(0).unwrap().count(), 1);
    assert_error!(loader(1025), Error::Limit { limit: 1024, .. });
}

#[test]
fn a_countless_broadcast_is_a_view_and_its_copy_an_error() {
    let tensor = Tensor::from(vec![true]).broadcast(&[COUNTLESS]).unwrap();
    assert!(tensor.view::<bool>().unwrap()[[COUNTLESS - 1]]);
    assert!(format!("{tensor:?}").contains("true, ..."));
    assert_error!(tensor.contiguous(), Error::OutOfMemory { .. });
    assert_error!(tensor.to_vec::<bool>(), Error::OutOfMemory { .. });
    assert_error!(tensor.into_arrow("x"), Error::OutOfMemory { .. });

    let offsets = arange(&[1]).broadcast(&[COUNTLESS]).unwrap();
    let empty_lists = Ragged::new(arange(&[0]), offsets).unwrap();
    assert_eq!(empty_lists.len(), COUNTLESS - 1);
    assert_error!(empty_lists.into_arrow("x"), Error::OutOfMemory { .. });
}

#[test]
fn countless_overlapping_bools_are_validated_once_each() {
    let tensor = |last| {
        let bytes = [vec![1_u8; 60], vec![last]].concat();
        Tensor::new(bytes.into(), DType::Bool, Layout::strided(&[2; 60], &[1; 60], 0).unwrap())
            .unwrap()
    };
    assert!(!tensor(0).view::<bool>().unwrap()[[1; 60]]);
    assert_error!(tensor(2).view::<bool>(), Error::InvalidValue { .. });
}

#[test]
fn countless_rows_without_values_are_not_visited() {
    let empty_rows = |item: DataType| -> ArrayRef {
        let (values, item) = (new_empty_array(&item), Field::new_list_field(item, true).into());
        Arc::new(FixedSizeListArray::try_new_with_length(item, 0, values, None, COUNTLESS).unwrap())
    };
    let lists = DataType::new_list(DataType::Int32, true);
    let ends = Int64Array::from(vec![COUNTLESS as i64]);
    let nulls = RunArray::<Int64Type>::try_new(&ends, &new_null_array(&lists, 1)).unwrap();

    let tensor = column(empty_rows(lists)).to_tensor(&Options::new()).unwrap();
    assert_eq!(tensor.shape(), [COUNTLESS, 0, 0]);
    assert_error!(column(Arc::new(nulls)).to_tensor(&Options::new()), Error::Null { row: 0, .. });
    let (values, _) =
        column(empty_rows(DataType::Int32)).pad(&PadOptions::new(), &Options::new()).unwrap();
    assert_eq!(values.shape(), [COUNTLESS, 0]);
    assert_error!(
        column(empty_rows(DataType::Int32)).to_ragged(&Options::new()),
        Error::OutOfMemory { .. }
    );
}

#[test]
fn a_loader_over_countless_rows_starts_at_once_or_refuses_to_shuffle() {
    let ends = Int64Array::from(vec![1 << 50]);
    let rows = RunArray::<Int64Type>::try_new(&ends, &one()).unwrap();
    let batch = RecordBatch::try_from_iter([("x", Arc::new(rows) as _)]).unwrap();
    let first = |loader: Result<Loader, Error>| {
        loader?.epoch(0)?.next().unwrap().map(|batch| batch["x"].to_vec::<i32>().unwrap())
    };
    let table = |options| first(Loader::from_table(batch.clone().into(), options));
    let stream = |options| {
        let reader = RecordBatchIterator::new([Ok(batch.clone())], batch.schema());
        first(Loader::from_reader(reader, options).map_err(Error::from))
    };
    let (plain, shuffled) = (LoaderOptions::new(1), LoaderOptions::new(1).shuffle(true));
    for batch in [table(plain.clone()), stream(plain), stream(shuffled.clone())] {
        assert_eq!(batch.unwrap(), [7]);
    }
    assert_error!(table(shuffled), Error::OutOfMemory { .. });
}

/// These would take 10^11 steps if each row visited the lists that it refers to.
#[test]
fn lists_that_many_rows_share_are_checked_once() {
    use arrow_array::{DictionaryArray, ListArray, ListViewArray, types::Int32Type};
    const MANY: usize = 300_000;
    let item = |values: &ArrayRef| Field::new_list_field(values.data_type().clone(), true).into();
    let lists = |values: ArrayRef, lengths: Vec<usize>| -> ArrayRef {
        let offsets = arrow_buffer::OffsetBuffer::from_lengths(lengths);
        Arc::new(ListArray::new(item(&values), offsets, values, None))
    };
    let empty_lists = lists(one(), vec![0; MANY]);
    let keys = DictionaryArray::<Int32Type>::new(
        vec![0; MANY].into(),
        lists(empty_lists.clone(), vec![MANY]),
    );
    let (starts, sizes) =
        ((0..MANY as i32).map(|row| row / 2).collect(), vec![MANY as i32 / 2; MANY].into());
    let views = ListViewArray::new(item(&empty_lists), starts, sizes, empty_lists, None);
    for (array, width) in [(Arc::new(keys) as ArrayRef, MANY), (Arc::new(views), MANY / 2)] {
        let (column, options) = (column(array.clone()), Options::new());
        assert_eq!(column.to_tensor(&options).unwrap().shape(), [MANY, width, 0]);
        assert_eq!(column.take(&vec![0; MANY], &options).unwrap().shape(), [MANY, width, 0]);
        assert_eq!(column.to_ragged(&options).unwrap().values().shape(), [MANY * width, 0]);
        let table = Table::from(RecordBatch::try_from_iter([("x", array)]).unwrap());
        assert_eq!(table.to_matrix(Order::RowMajor, &options).unwrap().shape(), [MANY, 0]);
        Loader::from_table(table, LoaderOptions::new(1)).unwrap();
    }
}

/// This would check 10^10 lists if each window looked at the whole chunk.
#[test]
fn a_window_looks_only_at_its_own_rows() {
    let lists = arrow_device::ArrowOptions::new().kind(arrow_device::ColumnKind::List);
    let batch = common::batch([arange(&[400_000, 1]).into_arrow_with("x", &lists).unwrap()]);
    let reader = RecordBatchIterator::new([Ok(batch.clone())], batch.schema());
    let options = LoaderOptions::new(16).shuffle(true).window(16).prefetch(0);
    assert_eq!(Loader::from_reader(reader, options).unwrap().epoch(0).unwrap().count(), 25_000);
}

/// And this would compare 10^10 names.
#[test]
fn each_of_many_columns_is_found_at_once() {
    let names: Vec<String> = (0..100_000).map(|index| index.to_string()).collect();
    let batch = RecordBatch::try_from_iter(names.iter().map(|name| (name, one()))).unwrap();
    let (array, table) =
        (DeviceArray::from_record_batch(batch.clone()).unwrap(), Table::from(batch));
    for name in &names {
        assert_eq!(array.column(name).unwrap().field().name(), name);
        assert_eq!(table.select([name]).unwrap().fields()[0].name(), name);
    }
}
