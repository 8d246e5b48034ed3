//! The pipeline of `examples/pipeline.rs`, beside the same one on plain arrow-rs with new `Vec`s.
//!
//! The two take turns, and the figures are the medians of the turns.

#[allow(dead_code, reason = "its `main` is not run here")]
#[path = "../examples/pipeline.rs"]
mod pipeline;

use std::sync::Arc;
use std::time::Instant;

use arrow_array::cast::AsArray;
use arrow_array::types::Float32Type;
use arrow_array::{ArrayRef, FixedSizeListArray, Float32Array, RecordBatch, StringArray};
use arrow_buffer::{BooleanBuffer, Buffer, OffsetBuffer};
use arrow_device::VecPool;
use arrow_schema::{DataType, Field, SchemaRef};
use dlpark::DlpackElement;
use dlpark::ffi::DLDevice;
use dlpark::versioned::Dlpack;
use pipeline::WIDTH;

const ROW_BYTES: usize = 4 * WIDTH + 16;
const TURNS: usize = 15;

fn produce_plainly(rows: usize, schema: &SchemaRef, item: &Arc<Field>) -> RecordBatch {
    let (scores, names, embeddings) = pipeline::fill(rows, None);
    let valid =
        scores.valid.map(|it| BooleanBuffer::new(Buffer::from_vec(it.bytes), 0, it.len).into());
    let text = Buffer::from_vec(names.values.into_bytes());
    let embeddings = Arc::new(Float32Array::from(embeddings));
    let columns: Vec<ArrayRef> = vec![
        Arc::new(Float32Array::new(scores.values.into(), valid)),
        Arc::new(StringArray::new(OffsetBuffer::new(names.offsets.into()), text, None)),
        Arc::new(FixedSizeListArray::new(item.clone(), WIDTH as i32, embeddings, None)),
    ];
    RecordBatch::try_new(schema.clone(), columns).unwrap()
}

fn export_plainly(batch: &RecordBatch) -> Dlpack {
    let values =
        batch.column(2).as_fixed_size_list().values().as_primitive::<Float32Type>().values();
    let (shape, strides) = ([batch.num_rows() as i64, WIDTH as i64], [WIDTH as i64, 1]);
    let metadata = dlpark::metadata::Dynamic::new(&shape[..], &strides[..]);
    let mut export = metadata.initialize(Arc::new(values.clone())).unwrap();
    export
        .set_data(values.as_ptr().cast_mut().cast())
        .set_dtype(f32::DTYPE)
        .set_device(DLDevice::CPU);
    // SAFETY: the descriptor is that of `values`, which it holds.
    unsafe { export.finish() }
}

fn main() {
    let (schema, item) =
        (pipeline::schema(), Arc::new(Field::new_list_field(DataType::Float32, false)));
    println!("| Batch | arrow-rs, us | Ours, us | arrow-rs / ours |\n|---|--:|--:|--:|");
    for kibibytes in [64, 256, 1 << 10, 4 << 10, 16 << 10, 64 << 10] {
        let (rows, pool) = ((kibibytes << 10) / ROW_BYTES, VecPool::new(512 << 20));
        let batches = ((256 << 10) / kibibytes).max(16);
        let time = |produce: &dyn Fn() -> RecordBatch, export| {
            let start = Instant::now();
            std::hint::black_box(pipeline::run(batches, produce, export));
            start.elapsed().as_secs_f64() * 1e6 / batches as f64
        };
        let turn = |_| {
            let plain = time(&|| produce_plainly(rows, &schema, &item), export_plainly);
            let ours = time(&|| pipeline::produce(rows, &schema, &pool), pipeline::export);
            [plain, ours, plain / ours]
        };
        let turns: Vec<_> = (0..TURNS).map(turn).collect();
        let [plain, ours, ratio] = [0, 1, 2].map(|figure| {
            let mut all: Vec<f64> = turns.iter().map(|turn| turn[figure]).collect();
            all.sort_by(f64::total_cmp);
            all[TURNS / 2]
        });
        println!("| {kibibytes} KiB | {plain:.1} | {ours:.1} | {ratio:.2}x |");
    }
}
