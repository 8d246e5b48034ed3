//! Any text as a loader's state. A refusal changes nothing, and a state that is accepted resumes into
//! the rest of the epoch that it names.
#![no_main]

use std::ops::Range;
use std::sync::Arc;

use arbitrary::{Result, Unstructured};
use arrow_device::Table;
use arrow_device::arrow_array::{Int64Array, RecordBatch, RecordBatchIterator, RecordBatchReader};
use arrow_device::arrow_schema::{ArrowError, SchemaRef};
use arrow_device::loader::{Fragments, Loader, LoaderOptions};
use fuzz::number;
use serde_json::{Value, json};

libfuzzer_sys::fuzz_target!(init: arrow_device::set_max_threads(1), |bytes: &[u8]| {
    // An error means only that the input ran out.
    _ = run(&mut Unstructured::new(bytes));
});

/// Batches whose ids count up through all of them.
#[derive(Clone)]
struct Parts(Vec<RecordBatch>);

impl Fragments for Parts {
    fn schema(&self) -> SchemaRef {
        self.0[0].schema()
    }

    fn row_counts(&self) -> Vec<usize> {
        self.0.iter().map(RecordBatch::num_rows).collect()
    }

    fn read(
        &self,
        fragment: usize,
        rows: Range<usize>,
        _: &[String],
    ) -> Result<Box<dyn RecordBatchReader + Send>, ArrowError> {
        let batch = self.0[fragment].slice(rows.start, rows.len());
        Ok(Box::new(RecordBatchIterator::new([Ok(batch)], self.schema())))
    }
}

fn open(parts: Parts, kind: u8, options: LoaderOptions) -> Option<Loader> {
    let rows = parts.row_counts().iter().sum();
    let loader = match kind {
        0 => Loader::from_table(Table::from_batches(&parts.0).unwrap(), options),
        1 => Loader::from_fragments(parts, options),
        _ => Loader::from_fn(
            move || {
                let batches = parts.0.clone().into_iter().map(Ok);
                Ok::<_, ArrowError>(RecordBatchIterator::new(batches, parts.schema()))
            },
            if kind == 2 { options.rows(rows) } else { options },
        ),
    };
    loader.ok()
}

fn ids(loader: &mut Loader, epoch: u64) -> Vec<Vec<i64>> {
    loader.epoch(epoch).unwrap().map(|batch| batch.unwrap()["id"].to_vec().unwrap()).collect()
}

/// A loader's own state with some entries changed, and perhaps some of its text.
fn altered(input: &mut Unstructured<'_>, state: &str) -> Result<String> {
    let mut state: serde_json::Map<String, Value> = serde_json::from_str(state).unwrap();
    for key in ["step", "epoch", "seed"] {
        state[key] = (number(input, 0..=12)? as u64).into();
    }
    for _ in 0..input.int_in_range(0..=2)? {
        let key = input.choose_iter(state.keys())?.clone();
        match input.int_in_range(0..=4)? {
            0 => state.remove(&key),
            1 => state.insert(key, Value::Null),
            2 => state.insert(key, number(input, 0..=12)?.into()),
            3 => state.insert(key, json!([input.arbitrary::<f64>()?])),
            _ => state.insert(key, input.arbitrary::<&str>()?.into()),
        };
    }
    let mut text = Value::Object(state).to_string().into_bytes();
    if input.arbitrary()? {
        let start = input.choose_index(text.len())?;
        let end = input.int_in_range(start..=text.len())?;
        text.splice(start..end, input.bytes(input.len())?.iter().copied());
    }
    Ok(String::from_utf8_lossy(&text).into())
}

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let (mut parts, mut rows) = (Parts(Vec::new()), 0);
    for _ in 0..input.int_in_range(1..=10)? {
        let start = rows;
        rows += input.int_in_range(0..=9)?;
        let ids = Arc::new(Int64Array::from_iter_values(start..rows));
        parts.0.push(RecordBatch::try_from_iter([("id", ids as _)]).unwrap());
    }
    let (kind, world_size) = (input.int_in_range(0..=3)?, input.int_in_range(1..=3)?);
    let mut options = LoaderOptions::new(input.int_in_range(1..=6)?)
        .shard(input.choose_index(world_size)?, world_size)
        .window(input.int_in_range(0..=20)?)
        .shuffle(input.arbitrary()?)
        .even(input.arbitrary()?)
        .drop_last(input.arbitrary()?)
        .prefetch(0);
    if input.arbitrary()? {
        options = options.splits(world_size * input.int_in_range(1..=3)?);
    }
    let Some(mut loader) = open(parts.clone(), kind, options.clone()) else { return Ok(()) };

    let before = loader.state();
    let text = altered(input, &before)?;
    let Ok(next_epoch) = loader.load_state(&text) else {
        assert_eq!(loader.state(), before);
        return Ok(());
    };
    let state: Value = serde_json::from_str(&text).unwrap();
    let [seed, epoch, step] = ["seed", "epoch", "step"].map(|key| state[key].as_u64().unwrap());
    let mut fresh = open(parts, kind, options.seed(seed)).unwrap();
    let whole = ids(&mut fresh, epoch);
    let rest = whole.get(step as usize..).unwrap_or_default();
    if next_epoch == epoch && step > whole.len() as u64 {
        // A stream may refuse a step past its end, since that shows other data than the state's.
        assert!(loader.epoch(epoch).unwrap().all(|batch| batch.is_err() && kind >= 2));
    } else if next_epoch == epoch {
        assert_eq!(ids(&mut loader, epoch), rest);
    } else {
        assert!(rest.is_empty() && next_epoch == epoch.wrapping_add(1));
        assert_eq!(ids(&mut loader, next_epoch), ids(&mut fresh, next_epoch));
    }
    Ok(())
}
