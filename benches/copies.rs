//! Each copy beside a plain one of as many bytes: the input's or the output's, whichever are more.
//! Both write memory that has been touched before. The plain copy is `copy_from_slice`.
#![allow(missing_docs, reason = "criterion's macros make public functions")]

use std::hint::black_box;
use std::sync::Arc;
use std::time::Duration;

use arrow_array::{ArrayRef, Float32Array, RecordBatch};
use arrow_buffer::NullBuffer;
use arrow_device::{
    ArrowOptions, Column, DType, Options, Order, PadOptions, Pool, Ragged, Table, Tensor,
};
use criterion::{Criterion, criterion_group, criterion_main};

const MILLION: usize = 1_000_000;

/// Seeded values below `limit`.
fn noise(limit: usize) -> impl Iterator<Item = usize> {
    let mut state = 1_u64;
    std::iter::repeat_with(move || {
        state =
            state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as usize % limit
    })
}

fn tensor(shape: &[usize], dtype: DType) -> Tensor {
    let values = noise(2).take(shape.iter().product()).map(|value| value as u8).collect();
    Tensor::from_vec(values, shape).unwrap().contiguous_with(&Options::new().dtype(dtype)).unwrap()
}

fn column(tensor: Tensor, chunks: usize) -> Column {
    let (field, array) = tensor.into_arrow("x").unwrap();
    let rows = array.len() / chunks;
    Column::new(field, (0..chunks).map(|chunk| array.slice(chunk * rows, rows)))
}

fn table(width: usize, chunks: usize, column: impl Fn(usize) -> ArrayRef) -> Table {
    let batch =
        RecordBatch::try_from_iter((0..width).map(|index| (index.to_string(), column(index))))
            .unwrap();
    let rows = batch.num_rows() / chunks;
    Table::from_batches(
        &(0..chunks).map(|chunk| batch.slice(chunk * rows, rows)).collect::<Vec<_>>(),
    )
    .unwrap()
}

fn numbers(rows: usize, dtype: DType) -> ArrayRef {
    tensor(&[rows], dtype).into_arrow("x").unwrap().1
}

/// `prepare` makes the input, only if the case is selected, and `run` gets options with a pool.
fn case<I, O>(
    c: &mut Criterion,
    name: &str,
    bytes: usize,
    prepare: impl Fn() -> I,
    run: impl Fn(&I, &Options, &ArrowOptions) -> O,
) {
    let mut group = c.benchmark_group(name);
    let (mut plain, mut input) = (None, None);
    group.bench_function("baseline", |b| {
        let (source, target) = plain.get_or_insert_with(|| (vec![1_u8; bytes], vec![2_u8; bytes]));
        b.iter(|| black_box(&mut *target).copy_from_slice(source));
    });
    let pool = Arc::new(Pool::new(1 << 30));
    let (options, arrow) =
        (Options::new().allocator(pool.clone()), ArrowOptions::new().allocator(pool));
    group.bench_function("ours", |b| {
        let input = input.get_or_insert_with(&prepare);
        b.iter(|| run(input, &options, &arrow));
    });
}

fn matrices(c: &mut Criterion) {
    let to_matrix = |table: &Table, options: &Options, _: &ArrowOptions| {
        table.to_matrix(Order::RowMajor, options).unwrap()
    };
    for (rows, width, chunks) in [
        (MILLION, 16, 1),
        (100_000, 256, 1),
        (4096, 48, 1),
        (MILLION, 17, 1),
        (400_000, 39, 1),
        (10 * MILLION, 16, 1),
        (MILLION, 160, 1),
        (MILLION, 16, 100),
        (MILLION, 16, 1000),
    ] {
        let name = format!("matrix {rows} x {width}, {chunks} chunks");
        case(
            c,
            &name,
            rows * width * 4,
            || table(width, chunks, |_| numbers(rows, DType::F32)),
            to_matrix,
        );
    }
    let mixed = |index: usize| [DType::I32, DType::I64, DType::F64][index % 3];
    let bytes = (0..16).map(|index| mixed(index).size() * MILLION).sum();
    case(
        c,
        "matrix of mixed types",
        bytes,
        || table(16, 1, |index| numbers(MILLION, mixed(index))),
        |table, options, arrow| to_matrix(table, &options.clone().dtype(DType::F32), arrow),
    );
    let with_nulls = |index: usize| -> ArrayRef {
        let nulls: NullBuffer =
            noise(10).skip(index * MILLION).take(MILLION).map(|draw| draw != 0).collect();
        Arc::new(Float32Array::new(vec![1.0; MILLION].into(), Some(nulls)))
    };
    case(
        c,
        "matrix with nulls",
        64 * MILLION,
        || table(16, 1, with_nulls),
        |table, options, arrow| to_matrix(table, &options.clone().fill(f32::NAN), arrow),
    );
    for width in [16, 17] {
        let names: Vec<String> = (0..width).map(|index| index.to_string()).collect();
        case(
            c,
            &format!("columns of {MILLION} x {width}"),
            width * 4 * MILLION,
            || tensor(&[MILLION, width], DType::F32),
            |matrix, _, arrow| matrix.clone().into_record_batch(&names, arrow).unwrap(),
        );
    }
}

fn layouts(c: &mut Criterion) {
    for (name, shape, axes, dtype) in [
        ("transpose 4096 x 4096", &[4096, 4096][..], &[1, 0][..], DType::F32),
        ("images HWC to CHW", &[256, 224, 224, 3], &[0, 3, 1, 2], DType::U8),
        ("images CHW to HWC", &[256, 3, 224, 224], &[0, 2, 3, 1], DType::U8),
    ] {
        let bytes = shape.iter().product::<usize>() * dtype.size();
        case(
            c,
            name,
            bytes,
            || tensor(shape, dtype).permute(axes).unwrap(),
            |tensor, options, _| tensor.contiguous_with(options).unwrap(),
        );
    }
    for (from, to) in
        [(DType::F32, DType::F16), (DType::F32, DType::BF16), (DType::I64, DType::I32)]
    {
        case(
            c,
            &format!("cast {from} to {to}"),
            16 * MILLION * from.size(),
            || tensor(&[16 * MILLION], from),
            |tensor, options, _| tensor.contiguous_with(&options.clone().dtype(to)).unwrap(),
        );
    }
    let flags = || tensor(&[64 * MILLION], DType::Bool);
    case(
        c,
        "unpack bools",
        64 * MILLION,
        || column(flags(), 1),
        |column, options, _| column.to_tensor(options).unwrap(),
    );
    case(c, "pack bools", 64 * MILLION, flags, |flags, _, arrow| {
        flags.clone().into_arrow_with("x", arrow).unwrap()
    });
}

fn rows(c: &mut Criterion) {
    let lists = || {
        let lengths = [0].into_iter().chain(noise(513).take(32_768));
        let offsets: Vec<i32> = lengths
            .scan(0, |end, len| Some(*end + len as i32).inspect(|next| *end = *next))
            .collect();
        let (field, array) =
            Ragged::new(tensor(&[offsets[32_768] as usize], DType::I32), offsets.into())
                .unwrap()
                .into_arrow("x")
                .unwrap();
        Column::new(field, [array])
    };
    case(c, "pad", 32_768 * 512 * 5, lists, |column, options, _| {
        column.pad(&PadOptions::new().length(512), options).unwrap()
    });

    // With fresh indices each time the rows come from memory, while the plain copy's few megabytes
    // stay in the cache. With the same ones, both do.
    let (indices, next) =
        (noise(200_000).take(4096 * 64).collect::<Vec<_>>(), std::cell::Cell::new(0));
    let embeddings = || column(tensor(&[200_000, 384], DType::F32), 20);
    case(c, "take", 4096 * 384 * 4, embeddings, |column, options, _| {
        column
            .take(&indices[next.replace((next.get() + 1) % 64) * 4096..][..4096], options)
            .unwrap()
    });
    case(c, "take the same rows", 4096 * 384 * 4, embeddings, |column, options, _| {
        column.take(&indices[..4096], options).unwrap()
    });
    case(c, "join chunks", 200_000 * 384 * 4, embeddings, |column, options, _| {
        column.to_tensor(options).unwrap()
    });
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(20).warm_up_time(Duration::from_millis(500)).measurement_time(Duration::from_secs(2));
    targets = matrices, layouts, rows
}
criterion_main!(benches);
