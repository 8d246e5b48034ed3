//! Each claim of no copy is shown by a pointer, and each recovery by a pointer and a capacity.

use std::sync::Arc;

use arrow_device::arrow_array::cast::AsArray;
use arrow_device::arrow_array::types::{Float32Type, Int32Type};
use arrow_device::arrow_array::{ArrayRef, Float32Array, RecordBatch, StringArray, UInt32Array};
use arrow_device::arrow_schema::{DataType, Schema};
use arrow_device::{ArrowOptions, Column, DType, DeviceBuffer, IntoVec, Options, RowType, Tensor};
use datafusion::arrow::compute::{self, kernels::numeric};
use datafusion::arrow::ipc;
use datafusion::datasource::file_format::options::ParquetReadOptions;
use datafusion::parquet::arrow::{ArrowWriter, arrow_reader::ParquetRecordBatchReader};
use datafusion::prelude::{SessionConfig, SessionContext};
use neighbours::{Result, burn, candle, image, ort, polars, safetensors};

const VALUES: [f32; 6] = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0];
const TRANSPOSED: [f32; 6] = [0.0, 3.0, 1.0, 4.0, 2.0, 5.0];

/// A tensor of 2 x 3 with room for 10, after a trip through Arrow, and its address.
fn matrix() -> Result<(Tensor, *const f32)> {
    let mut values = Vec::with_capacity(10);
    values.extend(VALUES);
    let pointer = values.as_ptr();
    let (field, array) = Tensor::from_vec(values, &[2, 3])?.into_arrow("x")?;
    Ok((Tensor::from_arrow(&field, array)?, pointer))
}

fn address(tensor: &Tensor) -> *const f32 {
    tensor.host_ptr().unwrap().cast()
}

#[test]
fn candle_takes_a_vec_and_gives_a_copy() -> Result<()> {
    let (tensor, pointer) = matrix()?;
    let place = |tensor: &candle_core::Tensor| match &*tensor.storage_and_layout().0 {
        candle_core::Storage::Cpu(candle_core::CpuStorage::F32(it)) => (it.as_ptr(), it.capacity()),
        _ => unreachable!(),
    };
    let transposed = candle::to_candle(tensor.permute(&[1, 0])?)?;
    assert_eq!(
        (transposed.dims(), transposed.flatten_all()?.to_vec1()?),
        (&[3, 2][..], TRANSPOSED.to_vec())
    );
    let own = candle::to_candle(tensor)?;
    assert_eq!(place(&own), (pointer, 10));
    for (theirs, expected) in [(own.clone(), VALUES), (own.t()?, TRANSPOSED)] {
        let back = candle::from_candle(&theirs)?;
        assert_eq!((back.shape(), back.as_slice()?), (theirs.dims(), &expected[..]));
    }
    Ok(())
}

#[test]
fn burn_takes_and_gives_the_same_vec_or_borrows_a_column() -> Result<()> {
    let (tensor, pointer) = matrix()?;
    let lent = burn::lend_to_burn(&tensor)?;
    assert_eq!((lent.as_slice::<f32>()?.as_ptr(), lent.as_slice()?), (pointer, &VALUES[..]));
    assert_eq!(burn::from_burn(lent)?.as_slice::<f32>()?, VALUES);
    let data = burn::to_burn(tensor)?;
    assert_eq!((data.as_slice::<f32>()?.as_ptr(), &data.shape()[..]), (pointer, &[2, 3][..]));
    let values = burn::from_burn(data)?.into_vec::<f32>()?;
    assert_eq!((values.as_ptr(), values.capacity()), (pointer, 10));
    Ok(())
}

#[test]
fn an_image_comes_back_from_arrow_as_itself() -> Result<()> {
    let picture = ::image::RgbImage::from_fn(4, 2, |x, y| [x as u8, y as u8, 9].into());
    let (before, expected) = ((picture.as_ptr(), picture.as_raw().capacity()), picture.clone());
    let (field, array) = image::from_image(picture)?.into_arrow("x")?;
    let tensor = Tensor::from_arrow(&field, array)?;
    assert_eq!(image::to_image(tensor.slice(1, .., -1)?)?.get_pixel(0, 1).0, [3, 1, 9]);
    assert!(image::to_image(tensor.select(2, 0)?).is_err());
    let picture = image::to_image(tensor)?;
    assert_eq!(((picture.as_ptr(), picture.as_raw().capacity()), &picture), (before, &expected));
    Ok(())
}

#[test]
fn a_series_shares_memory_both_ways() -> Result<()> {
    let (tensor, pointer) = matrix()?;
    let mut series = polars::to_series("x", &tensor)?;
    assert_eq!((series.f32()?.cont_slice()?.as_ptr(), series.len()), (pointer, 6));
    let part = polars::from_series(&series.slice(2, 3))?;
    assert_eq!((address(&part), part.as_slice()?), (pointer.wrapping_add(2), &VALUES[2..5]));
    series.append(&series.clone())?;
    assert_eq!(polars::from_series(&series)?.as_slice::<f32>()?, [VALUES, VALUES].concat());
    assert!(polars::from_series(&series.shift(1)).is_err());
    drop((series, part));
    let values = tensor.into_vec::<f32>()?;
    assert_eq!((values.as_ptr(), values.capacity()), (pointer, 10));
    Ok(())
}

#[test]
fn a_mapped_file_becomes_columns_where_it_lies() -> Result<()> {
    use ::safetensors::{Dtype, SafeTensors, tensor::TensorView};
    let (file, ids) = (tempfile::NamedTempFile::new()?, [7_i64, 8]);
    let tensors = [
        ("x", TensorView::new(Dtype::F32, vec![2, 3], arrow_device::bytemuck::bytes_of(&VALUES))?),
        ("id", TensorView::new(Dtype::I64, vec![2], arrow_device::bytemuck::bytes_of(&ids))?),
    ];
    std::fs::write(&file, ::safetensors::serialize(tensors, None)?)?;
    // SAFETY: nothing else knows the file.
    let map = unsafe { memmap2::Mmap::map(file.as_file()) }?;
    let (start, stored) =
        (map.as_ptr(), SafeTensors::deserialize(&map)?.tensor("x")?.data().as_ptr());
    let batches = [safetensors::to_columns(map)?];
    let [x, id] =
        ["x", "id"].map(|name| Column::from_batches(&batches, name)?.to_tensor(&Options::new()));
    let x = x?;
    assert_eq!((x.host_ptr(), x.shape(), x.as_slice()?), (Some(stored), &[2, 3][..], &VALUES[..]));
    assert_eq!(id?.to_vec::<i64>()?, ids);
    drop(batches);
    assert_eq!(x.into_owner::<memmap2::Mmap>()?.as_ptr(), start);
    Ok(())
}

/// An ONNX model that negates a float tensor, as protocol buffers.
fn negation() -> Vec<u8> {
    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let floats = |name| [field(1, name), field(2, &field(1, &[1 << 3, 1]))].concat();
    let node = [field(1, b"x"), field(2, b"y"), field(4, b"Neg")].concat();
    let graph =
        [field(1, &node), field(2, b"g"), field(11, &floats(b"x")), field(12, &floats(b"y"))];
    [vec![1 << 3, 8], field(7, &graph.concat()), field(8, &[2 << 3, 17])].concat()
}

#[test]
#[ignore = "needs ORT_DYLIB_PATH"]
fn onnx_runtime_reads_a_column_and_its_output_becomes_one() -> Result<()> {
    let environment = ::ort::init().with_telemetry(false).build()?;
    let mut session =
        ::ort::session::Session::builder(&environment)?.commit_from_memory(&negation())?;
    let (tensor, pointer) = matrix()?;
    let input = ort::to_ort(&tensor)?;
    assert_eq!(input.extract_tensor().1.as_ptr(), pointer);
    let output: ::ort::value::Tensor<f32> =
        session.run(::ort::inputs![input])?.remove("y").unwrap().downcast()?;
    let pointer = output.extract_tensor().1.as_ptr();
    let (field, array) = ort::from_ort(output)?.into_arrow("y")?;
    drop(session);
    let back = Tensor::from_arrow(&field, array)?;
    assert_eq!(
        (address(&back), back.shape(), back.as_slice()?),
        (pointer, &[2, 3][..], &VALUES.map(|it| -it)[..])
    );
    assert_eq!(back.into_owner::<ort::Output>()?.as_ref().as_ptr(), pointer);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn sql_runs_a_model_over_a_parquet_file() -> Result<()> {
    // Rows 32 to 63 are whole batches of nulls.
    let is_valid = |id: i32| id % 5 != 3 && !(32..64).contains(&id);
    let field = RowType::new(DType::U8, &[2, 3])?.to_field("image", &ArrowOptions::new())?;
    let pixels = Tensor::from_vec((0..600).map(|it| (it % 251) as u8).collect(), &[100, 2, 3])?;
    let images = pixels.into_array(&field, Some((0..100).map(is_valid).collect()))?;
    let (id, ids) = Tensor::from((0..100).collect::<Vec<i32>>()).into_arrow("id")?;
    let batch = RecordBatch::try_new(Schema::new(vec![id, field]).into(), vec![ids, images])?;
    let file = tempfile::Builder::new().suffix(".parquet").tempfile()?;
    let mut writer = ArrowWriter::try_new(file.reopen()?, batch.schema(), None)?;
    writer.write(&batch).and_then(|()| writer.close())?;

    let context = SessionContext::new_with_config(SessionConfig::new().with_batch_size(16));
    let options = ParquetReadOptions::new();
    context.register_parquet("images", file.path().to_str().unwrap(), options).await?;
    let table = context.table("images").await?;
    assert_eq!(RowType::of(table.schema().field(1))?.shape(), [Some(2), Some(3)]);
    let weights =
        candle_core::Tensor::arange(0_f32, 24.0, &candle_core::Device::Cpu)?.reshape((6, 4))?;
    context.register_udf(neighbours::datafusion::Embed::new(weights)?.into());
    let embedding = |id: i32| {
        let output =
            |j: i32| (0..6).map(|i| ((6 * id + i) % 251 * (4 * i + j)) as f32).sum::<f32>();
        is_valid(id).then(|| (0..4).map(output).collect::<Vec<_>>())
    };
    for (argument, rest, rows) in [
        ("image", "", 100),
        ("image", "where id % 7 = 0", 15),
        ("image", "where id > 1000", 0),
        ("image", "where image is null", 45),
        ("image", "order by id desc limit 5 offset 3", 5),
        ("image", "limit 3 offset 17", 3),
        ("case when id < 100 then image end", "", 100),
        ("null", "limit 2", 2),
    ] {
        let query = format!("select id, embed({argument}) as y from images {rest}");
        let batches = context.sql(&query).await?.collect().await?;
        assert_eq!(batches.iter().map(RecordBatch::num_rows).sum::<usize>(), rows, "{query}");
        for batch in batches {
            assert_eq!(
                batch.schema().field(1).extension_type_name(),
                Some("arrow.fixed_shape_tensor")
            );
            let ids = batch["id"].as_primitive::<Int32Type>().values();
            for (&id, row) in ids.iter().zip(batch["y"].as_fixed_size_list().iter()) {
                let row = row.map(|it| it.as_primitive::<Float32Type>().values().to_vec());
                assert_eq!(row, embedding(id).filter(|_| argument != "null"), "{query}");
            }
        }
    }
    Ok(())
}

#[test]
fn into_vec_after_arrows_operations_is_as_the_manual_says() -> Result<()> {
    let flat: ArrayRef = Arc::new(Float32Array::from(VALUES.to_vec()));
    let (_, lists) = matrix()?.0.into_arrow("x")?;
    let batch = RecordBatch::try_from_iter([("x", flat.clone())])?;
    let mut parquet = ArrowWriter::try_new(Vec::new(), batch.schema(), None)?;
    parquet.write(&batch)?;
    let parquet = arrow_device::bytes::Bytes::from(parquet.into_inner()?);
    let mut stream = ipc::writer::StreamWriter::try_new(Vec::new(), &batch.schema())?;
    stream.write(&batch)?;
    let stream = stream.into_inner()?;
    let only = |batch: RecordBatch| batch.into_parts().1.remove(0);
    let (indices, odd) =
        (UInt32Array::from(vec![1, 0]), |len| (0..len).map(|it| Some(it % 2 == 1)).collect());
    let integers = compute::cast(&flat, &DataType::Int32)?;
    for (operation, array, succeeds) in [
        ("Parquet", only(ParquetRecordBatchReader::try_new(parquet, 9)?.last().unwrap()?), true),
        ("concat", compute::concat(&[&flat, &flat])?, true),
        ("concat of lists", compute::concat(&[&lists, &lists])?, true),
        ("interleave", compute::interleave(&[&flat], &[(0, 1), (0, 0)])?, true),
        ("numeric cast", compute::cast(&integers, &DataType::Float32)?, true),
        (
            "filter that keeps most",
            compute::filter(&flat, &(0..6).map(|it| Some(it > 0)).collect())?,
            true,
        ),
        ("filter that keeps half", compute::filter(&flat, &odd(6))?, false),
        ("take", compute::take(&flat, &indices, None)?, true),
        ("filter of lists", compute::filter(&lists, &odd(2))?, false),
        ("take of lists", compute::take(&lists, &indices, None)?, false),
        ("float arithmetic", numeric::add(&flat, &flat)?, true),
        ("checked arithmetic", numeric::add(&integers, &integers)?, false),
        (
            "cast from text",
            compute::cast(&StringArray::from(vec!["1"]), &DataType::Float32)?,
            false,
        ),
        (
            "IPC",
            only(ipc::reader::StreamReader::try_new(&stream[..], None)?.last().unwrap()?),
            false,
        ),
    ] {
        let is_vec = match array.data_type() {
            DataType::Int32 => IntoVec::<Vec<i32>>::into_vec(array).is_ok(),
            _ => IntoVec::<Vec<f32>>::into_vec(array).is_ok(),
        };
        assert_eq!(is_vec, succeeds, "{operation}");
    }
    Ok(())
}

#[test]
fn arrows_own_in_place_calls_refuse_our_buffers_and_ours_do_not() -> Result<()> {
    let buffer = DeviceBuffer::from_vec(VALUES.to_vec()).into_arrow()?;
    let pointer = buffer.as_ptr();
    let buffer = buffer.into_vec::<f32>().unwrap_err().into_mutable().unwrap_err();
    let array = Float32Array::new(buffer.into(), None).unary_mut(|it| -it).unwrap_err();
    let array = Float32Array::from(array.into_vec()?).unary_mut(|it| -it).unwrap();
    assert_eq!((array.values().as_ptr(), array.value(5)), (pointer.cast(), -5.0));
    Ok(())
}

#[test]
fn the_manual_quotes_these_recipes() -> Result<()> {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let sources =
        std::fs::read_dir(root.join("src"))?.map(|file| std::fs::read_to_string(file?.path()));
    let squeeze = |text: &str| text.split_whitespace().collect::<String>();
    let sources = squeeze(&sources.collect::<std::io::Result<String>>()?);
    let manual = std::fs::read_to_string(root.join("../../docs/neighbours.md"))?;
    let quotes: Vec<_> =
        manual.split("```rust,ignore").skip(1).map(|it| it.split("```").next().unwrap()).collect();
    assert!(quotes.len() >= 7);
    for part in quotes.iter().flat_map(|quote| quote.split("\n\n")) {
        assert!(sources.contains(&squeeze(part)), "{part}");
    }
    Ok(())
}
