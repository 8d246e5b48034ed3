//! The advice of errors that only Rust meets works. The Python tests follow the rest.

mod common;

use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{ArrayRef, Int32Array, ListArray, RecordBatch, StructArray};
use arrow_device::loader::{Loader, LoaderOptions, Output};
use arrow_device::num_complex::Complex;
use arrow_device::{
    ArrowOptions, Column, ColumnKind, CopyPolicy, DType, Device, DeviceArray, DeviceBuffer, Layout,
    Options, Order, RowType, Table, Tensor,
};
use arrow_schema::Field;
use common::{arange, column, floats, says};

fn numbers(values: &[Option<i32>]) -> ArrayRef {
    Arc::new(Int32Array::from(values.to_vec()))
}

fn array(values: ArrayRef) -> DeviceArray {
    DeviceArray::from_arrow(Field::new("x", values.data_type().clone(), true), values).unwrap()
}

fn batch(name: &str, values: &[Option<i32>]) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable([(name, numbers(values), true)]).unwrap()
}

#[test]
fn contiguous_is_advised_only_where_it_serves() {
    let turned = arange(&[2, 2]).permute(&[1, 0]).unwrap();
    says(turned.as_slice::<i32>(), "make it with `contiguous`");
    assert_eq!(turned.contiguous().unwrap().as_slice::<i32>().unwrap(), [0, 2, 1, 3]);

    let (nulls, options) = (column(numbers(&[None, Some(1)])), Options::new().fill(7));
    let refused = nulls.to_tensor(&options.clone().copy(CopyPolicy::Never)).unwrap_err();
    assert!(refused.to_string().ends_with("allow one with the `copy` option"), "{refused}");
    assert_eq!(floats(&nulls.to_tensor(&options).unwrap()), [7.0, 1.0]);
}

#[test]
fn shapes() {
    let tensor = arange(&[2, 3]);
    says(tensor.reshape(&[5]), "give one of 6 elements");
    says(tensor.layout().dims::<1>(), "reshape the tensor");
    assert_eq!(tensor.reshape(&[6]).unwrap().layout().dims::<1>().unwrap(), [6]);
    says(tensor.permute(&[0, 0]), "name each of the 2 axes once");
    assert_eq!(tensor.permute(&[1, 0]).unwrap().shape(), [3, 2]);
    says(tensor.slice(0, .., 0), "use 1 to take every index");
    assert_eq!(floats(&tensor.slice(0, .., 1).unwrap()), floats(&tensor));
    says(tensor.broadcast(&[4, 3]), "only new axes and those of length 1 can grow");
    assert_eq!(arange(&[1, 3]).broadcast(&[5, 4, 3]).unwrap().len(), 60);
    says(Layout::strided(&[2, 3], &[1], 0), "give one for each");
    says(Layout::row_major(&[usize::MAX, 3]), "use smaller ones");
    assert_eq!(Layout::strided(&[2, 3], &[3, 1], 0).unwrap().len(), 6);
}

#[test]
fn elements() {
    let tensor = arange(&[2]);
    says(tensor.as_slice::<f64>(), "ask for int32, or cast them with the `dtype` option");
    assert_eq!((tensor.as_slice::<i32>().unwrap(), floats(&tensor)), (&[0, 1][..], vec![0.0, 1.0]));
    let complex = Tensor::from(vec![Complex::new(1_f32, 2.0)]);
    let cast = |dtype| complex.contiguous_with(&Options::new().dtype(dtype));
    says(cast(DType::F32), "keep the `dtype` as it is");
    assert_eq!(cast(DType::Complex64).unwrap().to_vec::<Complex<f32>>().unwrap()[0].im, 2.0);
    says("real".parse::<DType>(), "such as \"float32\"");
    assert_eq!("float32".parse::<DType>().unwrap(), DType::F32);

    let odd = DeviceBuffer::from_vec(vec![0x0202_0202_u32; 2]).slice(1..).unwrap();
    says(odd.slice(3..).unwrap().as_slice::<bool>(), "read the values as integers");
    says(odd.to_vec::<u32>(), "slice them or choose another type");
    assert_eq!(odd.as_slice::<u8>().unwrap(), [2; 7]);
    says(odd.slice(..4).unwrap().as_slice::<u32>(), "make a copy to align them");
    assert_eq!(odd.slice(..4).unwrap().to_vec::<u32>().unwrap(), [0x0202_0202]);
}

#[test]
fn owners() {
    let tensor = arange(&[2]);
    let mut holder = tensor.clone();
    says(holder.as_mut_slice::<i32>(), "drop its other holders");
    drop(tensor);
    assert_eq!(holder.as_mut_slice::<i32>().unwrap(), [0, 1]);
    let mut repeated = holder.broadcast(&[2, 2]).unwrap();
    drop(holder);
    says(repeated.view_mut::<i32>(), "or make a copy");
    let mut copy = repeated.contiguous().unwrap();
    assert_eq!(copy.as_mut_slice::<i32>().unwrap(), [0, 1, 0, 1]);

    let owned = || Tensor::from_owner([1_i32, 2], &[2]).unwrap();
    says(owned().into_vec::<i32>(), "`into_owner` with the type that went in");
    assert_eq!(owned().to_vec::<i32>().unwrap(), owned().into_owner::<[i32; 2]>().unwrap());
}

#[test]
fn an_empty_batch_tells_the_type() {
    let (empty, plain) = ([batch("x", &[])], Options::new());
    let arrays = [DeviceArray::from_record_batch(empty[0].clone()).unwrap()];
    says(Column::from_batches(&[], "x"), "pass an empty one");
    says(Column::from_device_arrays(&[]), "pass an empty one");
    says(Table::from_batches(&[]), "pass an empty one");
    says(Table::from_device_arrays(&[]), "pass an empty one");
    for tensor in [
        Column::from_batches(&empty, "x").unwrap().to_tensor(&plain),
        Column::from_device_arrays(&[array(numbers(&[]))]).unwrap().to_tensor(&plain),
        Table::from_batches(&empty).unwrap().to_matrix(Order::RowMajor, &plain),
        Table::from_device_arrays(&arrays).unwrap().to_matrix(Order::RowMajor, &plain),
    ] {
        assert_eq!(tensor.map(|it| (it.dtype(), it.len())).unwrap(), (DType::I32, 0));
    }
}

#[test]
fn structs_with_null_rows() {
    let (fields, columns, _) = StructArray::from(batch("a", &[Some(1), Some(2)])).into_parts();
    let structs: ArrayRef =
        Arc::new(StructArray::new(fields, columns, Some(vec![true, false].into())));
    says(array(structs.clone()).to_record_batch(), "use `to_arrow`, or drop such rows");
    says(array(structs.clone()).column("a"), "use it as one array");
    assert_eq!(&array(structs.clone()).to_arrow().unwrap(), &structs);
    let first = array(structs.slice(0, 1)).to_record_batch().unwrap();
    assert_eq!(first, batch("a", &[Some(1)]));
}

#[test]
fn a_column_of_structs_needs_one_type() {
    let structs: ArrayRef = Arc::new(StructArray::from(batch("a", &[Some(1)])));
    let field = Field::new("x", structs.data_type().clone(), true);
    let table =
        |second| Table::from_structs(&Column::new(field.clone(), [structs.clone(), second]));
    says(table(numbers(&[Some(2)])), "give them one type");
    let matrix = table(structs.clone()).unwrap().to_matrix(Order::RowMajor, &Options::new());
    assert_eq!(floats(&matrix.unwrap()), [1.0, 1.0]);
}

#[test]
fn options_go_to_the_call_that_takes_them() {
    let (values, filled) = (numbers(&[None]), Options::new().fill(7));
    says(array(values.clone()).to_device_with(Device::Cpu, &filled), "`fill` to `to_tensor`");
    says(Table::from_structs(&column(values.clone())), "`to_tensor` serves it");
    assert_eq!(floats(&array(values).to_tensor(&filled).unwrap()), [7.0]);

    let load = |output: Output| {
        let options = LoaderOptions::new(1).output(output);
        Loader::from_table(batch("x", &[Some(1)]).into(), options).map(|it| it.num_batches())
    };
    says(load(Output::arrow("x").fill(0)), "leave out its options");
    says(load(Output::matrix("m", ["x"]).stored(DType::I32)), "convert that column by itself");
    for output in [Output::arrow("x"), Output::column("x").stored(DType::I32)] {
        assert_eq!(load(output).unwrap(), Some(1));
    }

    let lists = ListArray::from_iter_primitive::<Int32Type, _, _>([Some([Some(1)])]);
    let row = RowType::of(array(Arc::new(lists)).field()).unwrap();
    let field = |kind| row.to_field("x", &ArrowOptions::new().kind(kind));
    says(field(ColumnKind::FixedShapeTensor), "choose another `kind`");
    assert_eq!(RowType::of(&field(ColumnKind::List).unwrap()).unwrap().shape(), [None]);
}

#[test]
fn a_streams_arrays_need_one_extension_type() {
    let tensors = |shape: &[usize]| {
        let (field, array) = arange(shape).into_arrow("x").unwrap();
        DeviceArray::from_arrow(field, array).unwrap()
    };
    let read = |second| {
        let first = tensors(&[1, 2, 3]);
        let stream = arrow_device::DeviceStream::new(
            first.field().clone(),
            Device::Cpu,
            [Ok(first), Ok(second)],
        );
        stream.collect::<Result<Vec<_>, _>>()
    };
    says(read(tensors(&[1, 3, 2])), "convert them to one type");
    assert_eq!(read(tensors(&[1, 2, 3])).unwrap().len(), 2);
}
