//! `Vec`s that come home by themselves.

use std::sync::Arc;
use std::sync::mpsc::{TryRecvError, channel};

use arrow_array::*;
use arrow_buffer::MutableBuffer;
use arrow_device::vecs::{self, Bits, List, Nullable};
use arrow_device::{ArrowOptions, DType, DeviceBuffer, Layout, Tensor, VecPool};
use arrow_schema::DataType;

use crate::{schema, text, through_c, through_our_c};

fn over(buffer: DeviceBuffer) -> Tensor {
    let layout = Layout::row_major(&[buffer.len() / 4]).unwrap();
    Tensor::new(buffer, DType::I32, layout).unwrap()
}

fn address<T>(values: Vec<T>) -> usize {
    values.as_ptr().addr()
}

const HOLDERS: [fn(DeviceBuffer) -> Box<dyn Send>; 6] = [
    |it| Box::new(it.slice(4..8).unwrap()),
    |it| Box::new(it.into_arrow().unwrap().slice(4)),
    |it| Box::new(it.into_bytes().unwrap()),
    |it| Box::new(over(it).into_dlpack().unwrap()),
    |it| Box::new(through_c(over(it).into_arrow("x").unwrap().1)),
    |it| Box::new(through_our_c(over(it).into_arrow("x").unwrap().1)),
];

#[test]
fn a_vec_comes_home_once_from_its_last_holder_on_any_thread() {
    for (first, last) in HOLDERS.into_iter().flat_map(|first| HOLDERS.map(|last| (first, last))) {
        let (mut values, (sender, home)) = (Vec::with_capacity(10), channel());
        values.extend([1, 2, 3]);
        let pointer = values.as_ptr();
        let buffer = DeviceBuffer::from_vec_with(values, move |it| sender.send(it).unwrap());
        let (first, last) = (first(buffer.clone()), last(buffer));
        drop(first);
        assert_eq!(home.try_recv(), Err(TryRecvError::Empty));
        std::thread::spawn(move || drop(last)).join().unwrap();
        let values = home.try_recv().unwrap();
        assert_eq!(
            (values.as_ptr(), values.capacity(), &values[..]),
            (pointer, 10, &[1, 2, 3][..])
        );
    }
}

#[test]
fn a_call_that_takes_the_memory_wins_over_the_callback() {
    let takers: [fn(DeviceBuffer) -> usize; 4] = [
        |it| address(it.into_vec::<i32>().unwrap()),
        |it| {
            let tail = it.slice(4..).unwrap();
            drop(it);
            address(tail.into_vec_or_copy::<i32>().unwrap())
        },
        |it| it.into_block().unwrap().as_mut_ptr().addr(),
        |it| {
            over(it)
                .into_arrow_with("x", &ArrowOptions::new().native(true))
                .unwrap()
                .1
                .to_data()
                .buffers()[0]
                .as_ptr()
                .addr()
        },
    ];
    for take in takers {
        let (values, (sender, home)) = (vec![1, 2], channel());
        let pointer = values.as_ptr().addr();
        assert_eq!(
            take(DeviceBuffer::from_vec_with(values, move |it| sender.send(it).unwrap())),
            pointer
        );
        assert_eq!(home.try_recv(), Err(TryRecvError::Disconnected));
    }
}

#[test]
fn the_callback_sees_writes_and_may_panic_or_use_the_crate() {
    let (sender, home) = channel();
    let mut buffer = DeviceBuffer::from_vec_with(vec![1, 2], move |values| {
        let again = DeviceBuffer::from(DeviceBuffer::from_vec(values).into_arrow().unwrap());
        sender.send(again.into_vec::<i32>().unwrap()).unwrap();
        panic!("on purpose");
    });
    buffer.as_mut_slice::<i32>().unwrap().reverse();
    drop(over(buffer).into_dlpack().unwrap());
    assert_eq!(home.try_recv(), Ok(vec![2, 1]));
}

#[test]
fn a_pool_reuses_what_any_holder_drops() {
    let pool = VecPool::new(1 << 20);
    let mut pointers = HOLDERS
        .map(|hold| {
            let mut values: Vec<i32> = pool.clone().vec(100);
            assert!(values.is_empty() && values.capacity() >= 100);
            values.resize(100, 7);
            let (pointer, bytes, holder) =
                (values.as_ptr(), 4 * values.capacity(), hold(pool.lend(values)));
            assert_eq!((pool.stats().used_bytes, pool.stats().idle_bytes), (bytes, 0));
            std::thread::spawn(move || drop(holder)).join().unwrap();
            assert_eq!((pool.stats().used_bytes, pool.stats().idle_bytes), (0, bytes));
            pointer
        })
        .to_vec();
    pointers.dedup();
    assert_eq!((pointers.len(), pool.stats().misses, pool.stats().hits), (1, 1, 5));
}

#[test]
fn idle_memory_serves_only_a_vec_that_could_free_it() {
    let pool = VecPool::new(1 << 20);
    drop(pool.lend(vec![0_u32; 1000]));
    let _others = (pool.vec::<u8>(4000), pool.vec::<u64>(500), pool.vec::<[u32; 3]>(300));
    let _sizes =
        (pool.vec::<u32>(1001), pool.vec::<u32>(10), pool.vec::<u32>(0), pool.vec::<()>(9));
    assert_eq!(pool.stats().hits, 0);
    assert_eq!(pool.vec::<[f32; 2]>(200).capacity(), 500);
}

#[test]
fn idle_bytes_are_capped_and_the_oldest_go_first() {
    let pool = VecPool::new(2500);
    let pointers =
        [1000, 1001, 1002, 2501].map(|len| pool.lend(vec![0_u8; len]).host_ptr().unwrap());
    assert_eq!(pool.stats().idle_bytes, 2003);
    assert_eq!(address(pool.vec::<u8>(900)), pointers[1].addr());
    pool.trim(0);
    assert_eq!(pool.stats().idle_bytes, 0);
}

#[test]
fn a_vec_may_outlive_its_pool() {
    let buffer = VecPool::new(1 << 20).lend(vec![1, 2]);
    assert_eq!(buffer.as_slice::<i32>().unwrap(), [1, 2]);
    let pool = VecPool::new(1 << 20);
    assert_eq!(pool.lend(vec![3]).into_vec::<i32>().unwrap(), [3]);
    assert_eq!((pool.stats().used_bytes, pool.stats().idle_bytes), (0, 0));
}

#[test]
fn a_lent_batch_returns_even_the_vecs_that_arrow_does_not_keep() {
    let pool = VecPool::new(1 << 20);
    let all_valid = Some(Bits { bytes: vec![1], len: 1 });
    let names = List { values: String::with_capacity(50), ..text(&[0, 0], "") };
    let columns = (Nullable { values: names, valid: all_valid },);
    let batch = vecs::into_batch_with(
        columns,
        schema([("x", DataType::Utf8)]),
        &ArrowOptions::new().lend(&pool),
    );
    assert_eq!((pool.stats().used_bytes, pool.stats().idle_bytes), (8, 51));
    drop(batch);
    assert_eq!((pool.stats().used_bytes, pool.stats().idle_bytes), (0, 59));
}

#[test]
fn reclaim_keeps_what_has_no_other_holder_and_could_be_a_vec() {
    let held: ArrayRef = Arc::new(Int64Array::from(vec![1, 2]));
    let aligned = MutableBuffer::from_len_zeroed(8);
    let runs =
        RunArray::try_new(&Int16Array::from(vec![2]), &Float64Array::from(vec![0.5])).unwrap();
    let matrix = Tensor::from_vec(vec![0_u8; 100], &[50, 2]).unwrap();
    let row = |index| matrix.select(0, index).unwrap().into_arrow("x").unwrap().1;
    let columns: [ArrayRef; 6] = [
        held.clone(),
        Arc::new(Int32Array::new(aligned.into(), None)),
        Arc::new(runs),
        Arc::new(Decimal128Array::from(vec![1, 2])),
        row(3),
        row(7),
    ];
    drop(matrix);
    let pool = VecPool::new(1 << 20);
    pool.reclaim(RecordBatch::try_from_iter(columns.map(|it| ("x", it))).unwrap());
    // The runs, the decimals, and the matrix once.
    assert_eq!(pool.stats().idle_bytes, 2 + 8 + 32 + 100);
    assert_eq!(held.to_data().buffer::<i64>(0), [1, 2]);

    let names = vecs::into_array(text(&[0, 3], "abc"), &crate::field(DataType::Utf8)).unwrap();
    pool.trim(0);
    pool.reclaim(RecordBatch::try_from_iter([("x", through_c(names))]).unwrap());
    assert_eq!(pool.stats().idle_bytes, 8 + 3);
}
