//! Tensors as columns.

use super::*;

#[test]
fn tensors_become_the_documented_types() {
    let kind_of = |tensor: Tensor, options: ArrowOptions| {
        let (field, array) = tensor.into_arrow_with("x", &options).unwrap();
        assert_eq!(field.data_type(), array.data_type());
        (array.data_type().to_string(), field.extension_type_name().map(String::from))
    };
    let (plain, named) = (
        |text: &str| (text.to_string(), None),
        |text: &str, name: &str| (text.to_string(), Some(name.to_string())),
    );
    let (cube, new) = (arange(&[1, 2, 3]), ArrowOptions::new);
    assert_eq!(kind_of(arange(&[2]), new()), plain("Int32"));
    assert_eq!(
        kind_of(cube.clone(), new()),
        named("FixedSizeList(6 x Int32)", "arrow.fixed_shape_tensor")
    );
    assert_eq!(
        kind_of(cube.clone(), new().kind(ColumnKind::FixedSizeList)),
        plain("FixedSizeList(2 x FixedSizeList(3 x Int32))")
    );
    assert_eq!(kind_of(cube.clone(), new().kind(ColumnKind::List)), plain("List(List(Int32))"));
    assert_eq!(kind_of(vec![true].into(), new()), plain("Boolean"));
    assert_eq!(
        kind_of(vec![true].into(), new().bool8(true).copy(CopyPolicy::Never)),
        named("Int8", "arrow.bool8")
    );
    assert_eq!(
        kind_of(vec![bf16::ONE].into(), new()),
        named("FixedSizeBinary(2)", "lance.bfloat16")
    );
    assert_eq!(
        kind_of(vec![Complex::new(0_f32, 1.0)].into(), new()),
        named("FixedSizeBinary(8)", "arrow_device.complex64")
    );
    assert_eq!(
        cube.clone().into_arrow("x").unwrap().0.extension_type_metadata(),
        Some(r#"{"shape":[2,3]}"#)
    );

    assert_error!(arange(&[]).into_arrow("x"), Error::WrongRank { found: 0, .. });
    assert_error!(
        Tensor::from(vec![true]).into_arrow_with("x", &new().copy(CopyPolicy::Never)),
        Error::CopyRequired { reason: CopyReason::Booleans, .. }
    );
    assert_error!(
        cube.permute(&[0, 2, 1]).unwrap().into_arrow_with("x", &new().copy(CopyPolicy::Never)),
        Error::CopyRequired { .. }
    );
    assert_error!(
        cube.reinterpret(DType::BF16)
            .unwrap()
            .into_arrow_with("x", &new().kind(ColumnKind::FixedShapeTensor)),
        Error::InvalidArgument { .. }
    );
    assert_error!(arange(&[0, 1 << 31]).into_arrow("x"), Error::Limit { .. });
}

#[test]
fn everyday_layouts_keep_their_logical_values() {
    let through_column = |tensor: Tensor| {
        let (field, array) = tensor.into_arrow("x").unwrap();
        Tensor::from_arrow(&field, array).unwrap().as_slice::<i32>().unwrap().to_vec()
    };
    assert_eq!(
        through_column(arange(&[2, 3, 4]).select(1, 0).unwrap()),
        [0, 1, 2, 3, 12, 13, 14, 15]
    );
    assert_eq!(
        through_column(arange(&[3, 4]).slice(1, .., -1).unwrap()),
        [3, 2, 1, 0, 7, 6, 5, 4, 11, 10, 9, 8]
    );
    assert_eq!(through_column(arange(&[2]).broadcast(&[2, 2]).unwrap()), [0, 1, 0, 1]);
    assert_eq!(through_column(arange(&[3, 2]).permute(&[1, 0]).unwrap()), [0, 2, 4, 1, 3, 5]);
    assert_eq!(
        through_column(arange(&[1, 2, 2, 2]).permute(&[0, 3, 1, 2]).unwrap()),
        [0, 2, 4, 6, 1, 3, 5, 7]
    );

    let checkers = Tensor::from_vec((0..90_003).map(|i| i % 7 == 0).collect(), &[3, 30_001])
        .unwrap()
        .permute(&[1, 0])
        .unwrap();
    let (field, array) = checkers.clone().into_arrow("x").unwrap();
    assert!(
        Tensor::from_arrow(&field, array).unwrap().to_vec::<bool>().unwrap()
            == checkers.to_vec::<bool>().unwrap()
    );
}

#[test]
fn name_shape_and_dtype_survive_parquet_and_ipc() {
    let name = "a \"quoted\" näme\n";
    for dtype in [DType::I32, DType::F16, DType::BF16, DType::F8E4M3Fn, DType::Complex64] {
        for shape in [&[4][..], &[2, 2], &[2, 3, 2]] {
            let mut tensor = arange(shape).reinterpret(dtype).unwrap();
            if shape.len() == 3 && dtype == DType::I32 {
                tensor = tensor.with_dim_names(["", name, "\\"]).unwrap();
            }
            let batch = common::batch([tensor.clone().into_arrow(name).unwrap()]);
            for stored in [common::through_parquet(&batch), common::through_ipc(&batch)] {
                let back = Column::from_batches(&[stored], name)
                    .unwrap()
                    .to_tensor(&Options::new())
                    .unwrap();
                assert_eq!(
                    (back.shape(), back.dtype(), back.dim_names()),
                    (tensor.shape(), dtype, tensor.dim_names())
                );
                assert_eq!(
                    back.reinterpret(DType::U8).unwrap().to_vec::<u8>().unwrap(),
                    tensor.reinterpret(DType::U8).unwrap().to_vec::<u8>().unwrap()
                );
            }
        }
    }
}
