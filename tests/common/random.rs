//! Random columns of every layout, beside the nested values that they hold.

use std::sync::Arc;

use arrow_array::types::{Int16Type, Int32Type};
use arrow_array::*;
use arrow_buffer::{NullBuffer, OffsetBuffer};
use arrow_device::{DType, Options};
use arrow_schema::Field;
use fastrand::Rng;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Null,
    Number(i32),
    List(Vec<Value>),
}

/// The rows of a column, and how they may be stored.
#[derive(Clone, Debug)]
pub struct Sample {
    pub rows: Vec<Value>,
    /// The usual length of the lists at each depth.
    pub dims: Vec<usize>,
    /// Whether any list at that depth has another length.
    pub ragged: Vec<bool>,
    element: usize,
}

impl Sample {
    /// With `regular`, only the outermost lists may differ in length, and only if that is `Some(true)`.
    pub fn new(rng: &mut Rng, regular: Option<bool>) -> Self {
        let rank = rng.usize(usize::from(regular == Some(true))..4);
        let dims: Vec<usize> = (0..rank).map(|_| [1, 2, 2, 3, 3, 0][rng.usize(..6)]).collect();
        let ragged = (0..rank).map(|depth| regular.map_or(rng.u8(..6) == 0, |it| it && depth == 0));
        let (ragged, element) = (ragged.collect(), rng.usize(..6));
        let mut sample = Self { rows: Vec::new(), dims, ragged, element };
        let nulls = [0, 0, 10, 40][rng.usize(..4)];
        while sample.rows.len() < 20 && rng.u8(..12) > 0 {
            let count = if rng.u8(..100) < nulls { rng.usize(..5) } else { 0 };
            sample.rows.extend(vec![Value::Null; count]);
            sample.rows.push(sample.value(rng, 0, nulls));
        }
        sample
    }

    fn value(&self, rng: &mut Rng, depth: usize, nulls: u8) -> Value {
        match self.dims.get(depth) {
            _ if rng.u8(..100) < nulls / (1 + 3 * depth as u8) => Value::Null,
            None if self.element < 2 => Value::Number(rng.i32(0..2)),
            None => Value::Number(rng.i32(0..130)),
            Some(&len) => {
                let len = if self.ragged[depth] { rng.usize(..4) } else { len };
                Value::List((0..len).map(|_| self.value(rng, depth + 1, nulls)).collect())
            }
        }
    }

    /// Some `rows` in a random layout. With `fixed`, that may declare their lengths.
    pub fn store(&self, rng: &mut Rng, rows: &[Value], fixed: bool) -> (Field, ArrayRef) {
        let (field, array) = self.array(rng, rows, 0, fixed);
        (field.with_name("x"), array)
    }

    fn array(&self, rng: &mut Rng, rows: &[Value], depth: usize, fixed: bool) -> (Field, ArrayRef) {
        // A slice of a longer array, so that offsets and bitmaps start anywhere.
        let skip = [0, 0, 1, 3][rng.usize(..4)];
        let mut all: Vec<Value> = (0..skip).map(|_| self.value(rng, depth, 30)).collect();
        all.extend_from_slice(rows);
        let (field, array) = match rng.u8(..8) {
            0 if !all.is_empty() => {
                let reversed: Vec<Value> = all.iter().rev().cloned().collect();
                let (field, values) = self.plain(rng, &reversed, depth, fixed);
                let key = |(index, row)| {
                    (row != &Value::Null || rng.bool()).then_some((all.len() - 1 - index) as i16)
                };
                let keys = all.iter().enumerate().map(key).collect();
                (field, Arc::new(DictionaryArray::<Int16Type>::new(keys, values)) as ArrayRef)
            }
            1 if self.element != 1 => {
                let runs: Vec<&[Value]> = all.chunk_by(PartialEq::eq).collect();
                let firsts: Vec<Value> = runs.iter().map(|run| run[0].clone()).collect();
                let ends = OffsetBuffer::<i32>::from_lengths(runs.iter().map(|run| run.len()));
                let (field, values) = self.plain(rng, &firsts, depth, fixed);
                let runs = RunArray::<Int32Type>::try_new(&ends[1..].to_vec().into(), &values);
                (field, Arc::new(runs.unwrap()) as ArrayRef)
            }
            _ => self.plain(rng, &all, depth, fixed),
        };
        (field.with_data_type(array.data_type().clone()), array.slice(skip, rows.len()))
    }

    fn plain(&self, rng: &mut Rng, rows: &[Value], depth: usize, fixed: bool) -> (Field, ArrayRef) {
        let field = |array: &ArrayRef| Field::new_list_field(array.data_type().clone(), true);
        let nulls = Some(NullBuffer::from_iter(rows.iter().map(|row| row != &Value::Null)));
        let Some(&size) = self.dims.get(depth) else {
            // What lies under a null fits no narrow type.
            let numbers =
                || rows.iter().map(|row| if let Value::Number(it) = row { *it } else { 1 << 20 });
            let array: ArrayRef = match self.element {
                0 => Arc::new(BooleanArray::new(numbers().map(|it| it != 0).collect(), nulls)),
                1 => {
                    let truths =
                        numbers().map(|it| it.min(1) as i8 * [1, 1, 1, 1, 1, 2][rng.usize(..6)]);
                    let array: ArrayRef = Arc::new(Int8Array::new(truths.collect(), nulls));
                    return (super::extension(&array, "arrow.bool8", ""), array);
                }
                2 => Arc::new(Float32Array::new(numbers().map(|it| it as f32).collect(), nulls)),
                3 => {
                    let cents = Decimal128Array::new(
                        numbers().map(|it| i128::from(it) * 100).collect(),
                        nulls,
                    );
                    Arc::new(cents.with_precision_and_scale(20, 2).unwrap())
                }
                _ => Arc::new(Int32Array::new(numbers().collect(), nulls)),
            };
            return (field(&array), array);
        };
        let kind = rng.u8(..if fixed && !self.ragged[depth] { 6 } else { 3 });
        let items = rows.iter().map(|row| match row {
            Value::List(items) => items.clone(),
            _ if kind < 3 && rng.bool() => Vec::new(),
            _ => (0..size).map(|_| self.value(rng, depth + 1, 50)).collect(),
        });
        let mut items: Vec<Vec<Value>> = items.collect();
        let lengths: Vec<usize> = items.iter().map(Vec::len).collect();
        if kind == 2 {
            items.reverse();
        }
        let (item, values) = self.array(rng, &items.concat(), depth + 1, fixed);
        let (item, offsets) = (Arc::new(item), OffsetBuffer::<i32>::from_lengths(lengths.clone()));
        let array: ArrayRef = match kind {
            0 => Arc::new(ListArray::new(item, offsets, values, nulls)),
            1 => Arc::new(LargeListArray::new(
                item,
                OffsetBuffer::from_lengths(lengths),
                values,
                nulls,
            )),
            2 => {
                let starts = offsets[1..].iter().map(|end| values.len() as i32 - end).collect();
                let sizes = lengths.iter().map(|&len| len as i32).collect();
                Arc::new(ListViewArray::new(item, starts, sizes, values, nulls))
            }
            _ => {
                let lists = FixedSizeListArray::try_new_with_length(
                    item,
                    size as i32,
                    values,
                    nulls,
                    rows.len(),
                );
                Arc::new(lists.unwrap())
            }
        };
        (field(&array), array)
    }

    /// The lengths that the rows tell, with 0 where none does.
    pub fn shape(&self) -> Vec<usize> {
        let mut level: Vec<&Value> = self.rows.iter().collect();
        let length = |_| {
            let lists = level
                .iter()
                .filter_map(|it| if let Value::List(items) = it { Some(items) } else { None });
            let lists: Vec<_> = lists.collect();
            level = lists.iter().copied().flatten().collect();
            lists.iter().map(|items| items.len()).max().unwrap_or(0)
        };
        (0..self.dims.len()).map(length).collect()
    }
}

impl Value {
    /// The numbers in this shape, with `fill` for nulls and after short lists.
    pub fn flatten(&self, shape: &[usize], fill: f64) -> Vec<f64> {
        let mut values = match self {
            Self::Null => Vec::new(),
            Self::Number(number) => vec![f64::from(*number)],
            Self::List(items) => {
                items.iter().flat_map(|item| item.flatten(&shape[1..], fill)).collect()
            }
        };
        values.resize(shape.iter().product(), fill);
        values
    }
}

/// Options that may or may not suit a sample.
pub fn options(rng: &mut Rng) -> Options {
    let mut options = Options::new();
    if let Some(dtype) = [None, None, Some(DType::F32), Some(DType::I8)][rng.usize(..4)] {
        options = options.dtype(dtype);
    }
    if rng.bool() { options.fill(1) } else { options }
}
