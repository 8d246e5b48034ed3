//! A producer, a stage of Arrow kernels and a consumer of DLPack, on three threads. The producer's `Vec`s
//! come back to it by themselves, whichever thread drops them last.
//!
//! `cargo run --release --example pipeline`

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;
use std::sync::mpsc::sync_channel;

use arrow_device::arrow_array::{Float32Array, RecordBatch};
use arrow_device::arrow_schema::{DataType, Field, Schema, SchemaRef};
use arrow_device::dlpark::versioned::Dlpack;
use arrow_device::vecs::{self, Bits, List, Nullable};
use arrow_device::{ArrowOptions, Tensor, VecPool};

pub(crate) const WIDTH: usize = 64;
const WORDS: [&str; 4] = ["arrow", "tensor", "größe", "a longer name"];
/// One batch on each thread, and one in each channel.
const IN_FLIGHT: usize = 5;

/// Scores, names and embeddings.
pub(crate) type Columns = (Nullable<Vec<f32>>, List<String>, Vec<f32>);

pub(crate) fn schema() -> SchemaRef {
    let embedding = DataType::new_fixed_size_list(DataType::Float32, WIDTH as i32, false);
    Arc::new(Schema::new(vec![
        Field::new("score", DataType::Float32, true),
        Field::new("name", DataType::Utf8, false),
        Field::new("embedding", embedding, false),
    ]))
}

/// A batch's rows, in `Vec`s from the pool or else in new ones.
pub(crate) fn fill(rows: usize, pool: Option<&VecPool>) -> Columns {
    fn empty<T>(pool: Option<&VecPool>, capacity: usize) -> Vec<T> {
        pool.map_or_else(|| Vec::with_capacity(capacity), |pool| pool.vec(capacity))
    }
    let (mut scores, mut embeddings) = (empty(pool, rows), empty(pool, rows * WIDTH));
    let mut valid = Bits { bytes: empty(pool, rows.div_ceil(8)), len: 0 };
    let text = String::from_utf8(empty(pool, rows * 8)).expect("it is empty");
    let mut names = List { offsets: empty(pool, rows + 1), values: text };
    names.offsets.push(0);
    for row in 0..rows {
        scores.push(row as f32);
        valid.push(row % 10 != 9);
        names.values.push_str(WORDS[row % WORDS.len()]);
        names.offsets.push(names.values.len() as i32);
        embeddings.extend([row as f32; WIDTH]);
    }
    (Nullable { values: scores, valid: Some(valid) }, names, embeddings)
}

pub(crate) fn produce(rows: usize, schema: &SchemaRef, pool: &VecPool) -> RecordBatch {
    let lent = ArrowOptions::new().lend(pool);
    vecs::into_batch_with(fill(rows, Some(pool)), schema.clone(), &lent)
        .expect("the rows are valid")
}

/// Halves the scores. The other columns pass through.
fn stage(batch: RecordBatch) -> RecordBatch {
    let (schema, mut columns, _) = batch.into_parts();
    let half = Float32Array::new_scalar(0.5);
    columns[0] = arrow_arith::numeric::mul(&columns[0], &half).expect("both are floats");
    RecordBatch::try_new(schema, columns).expect("the types are the same")
}

pub(crate) fn export(batch: &RecordBatch) -> Dlpack {
    let embeddings = Tensor::from_arrow(batch.schema_ref().field(2), batch.column(2).clone());
    embeddings.expect("they have no nulls").into_dlpack().expect("they are on the host")
}

/// Stands for a framework, which sees only the descriptor. Returns the last row's first number.
fn consume(embeddings: &Dlpack) -> f32 {
    // SAFETY: the tensor is a row-major matrix of `f32` on the host, with at least one row.
    unsafe {
        let tensor = embeddings.tensor();
        let values = tensor.data.byte_add(tensor.byte_offset as usize).cast::<f32>();
        values.add((*tensor.shape as usize - 1) * WIDTH).read()
    }
}

/// Runs this many batches from `produce`, which is called on this thread, through the other two.
pub(crate) fn run(
    batches: usize,
    mut produce: impl FnMut() -> RecordBatch,
    export: fn(&RecordBatch) -> Dlpack,
) -> f32 {
    let ((to_stage, produced), (to_consumer, staged)) = (sync_channel(1), sync_channel(1));
    std::thread::scope(|scope| {
        scope.spawn(move || produced.into_iter().try_for_each(|it| to_consumer.send(stage(it))));
        let consumer =
            scope.spawn(move || staged.into_iter().map(|it| consume(&export(&it))).sum());
        (0..batches).for_each(|_| to_stage.send(produce()).expect("the stage is running"));
        drop(to_stage);
        consumer.join().expect("the consumer does not panic")
    })
}

thread_local! {
    static BUFFERS: Cell<usize> = const { Cell::new(0) };
}

/// Counts each thread's allocations of a kibibyte or more. Arrow's arrays themselves are smaller.
struct Counting;

#[global_allocator]
static HEAP: Counting = Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BUFFERS.set(BUFFERS.get() + usize::from(layout.size() >= 1024));
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(ptr, layout) }
    }
}

/// The buffers that the producer allocates to warm up, and then for this many batches.
pub(crate) fn count_buffers(rows: usize, batches: usize) -> [usize; 2] {
    let (schema, pool, mut counts) = (schema(), VecPool::new(256 << 20), [0; 2]);
    let mut counted = |phase: usize| {
        let (before, batch) = (BUFFERS.get(), produce(rows, &schema, &pool));
        counts[phase] += BUFFERS.get() - before;
        batch
    };
    // The pool is warm once it has seen as many batches at a time as the pipeline can hold.
    drop([(); IN_FLIGHT].map(|()| counted(0)));
    let sum = run(batches, || counted(1), export);
    assert_eq!(sum, (batches * (rows - 1)) as f32);
    counts
}

fn main() {
    let [cold, warm] = count_buffers(16_384, 100);
    println!(
        "the producer allocated {cold} buffers to warm up, and {warm} for the next 100 batches"
    );
}
